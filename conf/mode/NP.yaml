_target_: fa_runner.rules.NP
epsilon: 1e-3
samples: 4
