_target_: fa_runner.training.schedules.linear
warmup: 0.0
