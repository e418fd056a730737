# @package _global_
# Chosen on the validation split: one network and one rate that suit every rule.
model:
  activation: tanh
lr: 3e-3
