_target_: fa_runner.rules.FDFA
feedback_lr: 1e-4
