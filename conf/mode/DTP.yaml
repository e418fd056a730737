_target_: fa_runner.rules.DTP
nudge: 0.1
noise: 0.1
fixed_inverse: false
inverse_lr_scale: 1.0
