# @package _global_
optimizer:
  _target_: fa_runner.training.muon.Muon
  momentum: 0.95
  conv_only: false
  betas: [0.9, 0.999]
  eps: 1e-8
  # Kolen-Pollack's W and B converge only through decay.
  weight_decay: ${by_mode:{KP:1.0, DKP:0.3, default:0.01}}
lr: ${default_rate:3e-3}
