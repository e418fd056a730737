# @package _global_
defaults:
  - drtp_cifar10

model:
  spec: ${by_model:{topology:CONV_64_3_1_1_CONV_256_3_1_1_FC_1000_FC_1000_FC_10}}
  init: ${by_model:{topology:pytorch}}
