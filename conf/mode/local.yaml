_target_: fa_runner.rules.Local
fixed_head: false
head_inputs: 2048
update_in_forward: auto
