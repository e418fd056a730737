# @package _global_
defaults:
  - drtp_mnist_conv

model:
  freeze_conv: ${by_model:{topology:true, cnn:true, lenet:true}}
lr: ${by_mode:{FA:1.5e-4, sDFA:5e-4, DRTP:5e-4, shallow:5e-3, default:5e-5}}
lr_source: >-
  ${by_mode:{BP:published, FA:published, DFA:published, sDFA:published, DRTP:published, shallow:published,
  default:borrowed}}
