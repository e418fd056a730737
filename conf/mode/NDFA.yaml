_target_: fa_runner.rules.NDFA
fixed_head: false
head_width: 128
head_inputs: 2048
