_target_: fa_runner.rules.PC
steps: null
rate: auto
momentum: 0.0
