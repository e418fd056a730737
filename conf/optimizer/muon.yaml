# @package _global_
optimizer:
  _target_: fa_runner.training.muon.Muon
  momentum: 0.95
  # Kolen-Pollack's W and B converge only through decay.
  weight_decay: ${by_mode:{KP:1.0, default:0.01}}
lr: 3e-3
