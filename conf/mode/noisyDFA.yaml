_target_: fa_runner.rules.NoisyDFA
distribution: uniform
noise_mean: 0.03
noise_std: 0.618
