# @package _global_
defaults:
  - override /model: cnn

dataset:
  _target_: fa_runner.data.cifar10
  flip: true
epochs: 8
batch_size: 100
