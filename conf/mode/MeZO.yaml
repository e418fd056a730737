_target_: fa_runner.rules.MeZO
epsilon: 1e-3
samples: 1
