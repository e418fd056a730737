_target_: fa_runner.rules.F3
