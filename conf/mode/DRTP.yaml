_target_: fa_runner.rules.DRTP
center_targets: false
update_in_forward: auto
