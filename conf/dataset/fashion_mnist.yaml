# @package _global_
dataset:
  _target_: fa_runner.data.fashion_mnist
epochs: 10
