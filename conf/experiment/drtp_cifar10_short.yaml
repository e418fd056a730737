# @package _global_
# FC1-500 in 30 epochs instead of 200. The rates were chosen with val_fraction=0.1.
defaults:
  - drtp_cifar10
  - override /scheduler: linear

model:
  spec: ${by_model:{topology:FC_500_FC_10}}
epochs: 30
lr: ${by_mode:{DFA:1e-4, DRTP:1e-3, default:3e-4}}
lr_source: ${by_mode:{BP:tuned, FA:tuned, DFA:tuned, DRTP:tuned, default:borrowed}}

hydra:
  sweeper:
    params:
      mode: BP,FA,DFA,DRTP
