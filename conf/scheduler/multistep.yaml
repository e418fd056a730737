_target_: fa_runner.training.schedules.multistep
warmup: 0.0
milestones: [0.5, 0.75]
gamma: 0.1
