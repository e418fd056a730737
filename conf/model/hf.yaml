# @package _global_
model:
  _target_: fa_runner.models.hf
  arch: ???
  pretrained: true
  lora: null
  lora_targets: null
dataset:
  image_size: null
