# @package _global_
dataset:
  _target_: fa_runner.data.digits
epochs: 30
batch_size: 64
alignment:
  every: 100
