_target_: fa_runner.rules.EPC
steps: 5
rate: 0.001
