# @package _global_
defaults:
  - override /mode: FA
  - override /optimizer: sgd

model:
  hidden: [12, 7]
lr: 2e-3
batch_size: 100
