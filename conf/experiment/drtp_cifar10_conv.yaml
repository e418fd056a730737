# @package _global_
defaults:
  - drtp_cifar10

model:
  spec: ${by_model:{topology:CONV_64_3_1_1_CONV_256_3_1_1_FC_1000_FC_1000_FC_10}}
  init: ${by_model:{topology:pytorch}}
# The authors' rates for FA, DFA and shallow are not known, and these are untuned.
lr: ${by_mode:{BP:1.5e-4, sDFA:1.5e-5, shallow:1.5e-4, default:5e-5}}
lr_source: ${by_mode:{BP:published, sDFA:published, DRTP:published, default:borrowed}}
