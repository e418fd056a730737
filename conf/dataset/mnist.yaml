# @package _global_
dataset:
  _target_: fa_runner.data.mnist
epochs: 10
