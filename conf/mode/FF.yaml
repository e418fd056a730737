_target_: fa_runner.rules.FF
threshold: 0.2
head_lr_scale: 1.0
