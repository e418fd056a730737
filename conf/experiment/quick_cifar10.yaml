# @package _global_
# model=cnn for a few minutes on a CPU. Release 8573b82 had this recipe as best_cifar10.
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
