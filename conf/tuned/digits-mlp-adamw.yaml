# @package _global_
defaults:
  - digits-mlp-adam
