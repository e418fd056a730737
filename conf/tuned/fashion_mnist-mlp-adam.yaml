# @package _global_
defaults:
  - mnist-mlp-adam
  - _self_

lr_source: borrowed
