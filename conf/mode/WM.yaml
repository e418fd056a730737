_target_: fa_runner.rules.WM
mirror_rate: 0.02
mirror_decay: 0.02
mirror_samples: 512
