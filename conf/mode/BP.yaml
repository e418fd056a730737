_target_: fa_runner.rules.BP
checkpoint: false
