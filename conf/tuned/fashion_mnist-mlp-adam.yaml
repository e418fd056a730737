# @package _global_
defaults:
  - mnist-mlp-adam
