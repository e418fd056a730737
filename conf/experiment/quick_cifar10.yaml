# @package _global_
# Our recipe for a few minutes on a CPU, chosen on the validation split.
defaults:
  - override /dataset: cifar10
  - override /optimizer: adamw
  - override /tuned: null

optimizer:
  weight_decay: ${by_mode:{BP:0.5, KP:0.5, default:0.01}}
lr: ${by_mode:{FA:1e-3, DRTP:1e-3, default:3e-3}}
epochs: 10

hydra:
  sweeper:
    params:
      mode: BP,FA,DFA,DRTP,KP
