# @package _global_
defaults:
  - override /optimizer: sgd

preconditioner:
  _target_: fa_runner.KFAC
  fisher: sampled
  factors: both
  damping: ${by_mode:{DRTP:1.0, sDFA:1.0, default:2.0}}
  decay: 0.9
  factor_every: 10
  inverse_every: 50
  warm_start: 10
  # The trust region does better on few layers and on signals that shrink with the loss. It would
  # magnify one that starts from zero.
  step_control: >-
    ${by_mode:{DRTP:norm, sDFA:norm, local:norm, predsim:norm, FDFA:norm,
    default:${by_model:{mlp:kl, small_mlp:kl, lstm:kl, default:norm}}}}
  max_kl: 0.3
  max_forward_block: 1024
  max_backward_block: 256
  memory_limit_mb: 2048
  diagonal: []
  from_activations: true
vars:
  kfac_lr: >-
    ${by_mode:{DRTP:0.03, sDFA:0.03, local:0.03, predsim:0.03, FDFA:0.03,
    default:${by_model:{mlp:0.01, small_mlp:0.01, lstm:0.01, default:0.03}}}}
lr: ${default_rate:${by_optimizer:{sgd:${vars.kfac_lr}, nag:${vars.kfac_lr}, default:1e-3}}}
