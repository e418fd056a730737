# @package _global_
defaults:
  - override /optimizer: sgd

preconditioner:
  _target_: fa_runner.KFAC
  fisher: sampled
  factors: both
  damping: 0.3
  decay: 0.9
  factor_every: 10
  inverse_every: 50
  warm_start: 10
  step_control: kl
  max_kl: 1.0
  max_forward_block: 1024
  max_backward_block: 256
  memory_limit_mb: 2048
  diagonal: []
