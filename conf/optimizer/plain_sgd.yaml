# @package _global_
optimizer:
  _target_: torch.optim.SGD
  momentum: 0.0
  # Kolen-Pollack's W and B converge only through decay.
  weight_decay: ${by_mode:{KP:3e-3, DKP:1e-3, default:0.0}}
lr: ${default_rate:${by_mode:{MeZO:3e-3, default:0.1}}}
