# @package _global_
# The small net of Lin et al. in 20 epochs instead of 100. docs/results.md lists what else differs.
defaults:
  - override /mode: NDFA
  - override /dataset: cifar10
  - override /model: small_cnn
  - override /optimizer: adamw

dataset:
  crop: 1
mode:
  # Behind the flattening, predsim's second head would be a 5760 × 5760 matrix, not a convolution.
  tap_position: ${by_mode:{predsim:activation, default:input}}
lr_scale: >-
  ${by_model:{small_cnn:${by_mode:{BP:null, default:{conv*:0.1, norm*:0.1}}}}}
batch_size: 64
epochs: 20

hydra:
  sweeper:
    params:
      mode: BP,DFA,DKP,FDFA,predsim,NDFA
