# @package _global_
model:
  _target_: fa_runner.models.timm
  arch: ???
  pretrained: true
dataset:
  image_size: null
