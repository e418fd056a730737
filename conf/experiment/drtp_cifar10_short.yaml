# @package _global_
# FC1-500 in 30 epochs instead of 200.
defaults:
  - drtp_cifar10
  - override /scheduler: linear

model:
  spec: ${by_model:{topology:FC_500_FC_10}}
epochs: 30

hydra:
  sweeper:
    params:
      mode: BP,FA,DFA,DRTP
