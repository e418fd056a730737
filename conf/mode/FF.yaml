_target_: fa_runner.rules.FF
label: extra_inputs
threshold: auto
head_lr_scale: 1.0
