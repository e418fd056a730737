_target_: fa_runner.rules.CwComp
update_in_forward: auto
