# @package _global_
defaults:
  - drtp_mnist

model:
  spec: ${by_model:{topology:FC_1000_FC_1000_FC_10}}
