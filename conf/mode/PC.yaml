_target_: fa_runner.rules.PC
steps: null
rate: 0.1
momentum: 0.0
