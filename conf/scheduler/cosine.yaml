_target_: fa_runner.training.schedules.cosine
warmup: 0.0
