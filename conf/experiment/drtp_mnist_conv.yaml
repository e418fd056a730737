# @package _global_
defaults:
  - drtp_mnist

model:
  spec: ${by_model:{topology:CONV_32_5_1_2_FC_1000_FC_10}}
