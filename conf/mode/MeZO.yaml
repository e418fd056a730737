# @package _global_
# As its authors train: by SGD that keeps no state, and without dropout.
defaults:
  - override /optimizer: plain_sgd

mode:
  _target_: fa_runner.rules.MeZO
  epsilon: 1e-3
  samples: 1
  dropout: false
