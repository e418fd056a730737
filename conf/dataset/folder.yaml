# @package _global_
defaults:
  - override /model: cnn

dataset:
  _target_: fa_runner.data.folder
  path: ???
  splits: null
  image_size: null
  channels: null
  memory_limit_mb: 4096
  workers: 2
batch_size: 64
