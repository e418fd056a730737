# @package _global_
defaults:
  - drtp_mnist

model:
  spec: ${by_model:{topology:CONV_32_5_1_2_FC_1000_FC_10}}
lr: ${by_mode:{FA:5e-5, DFA:5e-5, sDFA:1.5e-4, DRTP:1.5e-4, shallow:5e-3, default:5e-4}}
lr_source: >-
  ${by_mode:{BP:published, FA:published, DFA:published, sDFA:published, DRTP:published, shallow:published,
  default:borrowed}}
