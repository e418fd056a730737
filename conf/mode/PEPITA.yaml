_target_: fa_runner.rules.PEPITA
