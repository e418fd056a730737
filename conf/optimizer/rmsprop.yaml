# @package _global_
optimizer:
  _target_: torch.optim.RMSprop
  alpha: 0.99
  momentum: 0.0
  eps: 1e-8
  # Kolen-Pollack's W and B converge only through decay.
  weight_decay: ${by_mode:{KP:3e-4, DKP:1e-4, default:0.0}}
lr: ${default_rate:5e-4}
