_target_: fa_runner.training.schedules.constant
warmup: 0.0
