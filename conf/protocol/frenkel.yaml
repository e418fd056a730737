# @package _global_
# What the experiments of Frenkel, Lefebvre and Bol (arXiv 1909.01311) share.
loss: bce
val_fraction: 0
mode:
  # Their code sums direct signals over the batch, and for DFA over the ten outputs too.
  gain: >-
    ${by_mode:{DFA:${times:${batch_size},10}, sDFA:${batch_size}, DRTP:${batch_size}, default:1}}

hydra:
  sweeper:
    params:
      mode: BP,FA,DFA,sDFA,DRTP,shallow
