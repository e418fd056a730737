# @package _global_
defaults:
  - drtp_mnist_conv

model:
  freeze_conv: ${by_model:{topology:true, cnn:true, lenet:true}}
