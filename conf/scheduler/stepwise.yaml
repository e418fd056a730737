_target_: fa_runner.training.schedules.stepwise
warmup: 0.0
after: null
gamma: 0.95
