# @package _global_
optimizer:
  _target_: torch.optim.AdamW
  betas: [0.9, 0.999]
  eps: 1e-8
  # Kolen-Pollack's W and B converge only through decay.
  weight_decay: ${by_mode:{KP:1.0, DKP:0.3, default:0.01}}
lr: ${default_rate:${by_mode:{KP:3e-3, DKP:3e-3, default:1e-3}}}
