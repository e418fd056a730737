# @package _global_
model:
  _target_: fa_runner.models.hf
  arch: ???
  pretrained: true
dataset:
  image_size: null
