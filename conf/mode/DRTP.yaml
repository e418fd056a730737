_target_: fa_runner.rules.DRTP
center_targets: true
update_in_forward: false
