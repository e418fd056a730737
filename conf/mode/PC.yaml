_target_: fa_runner.rules.PC
inner: BP
steps: null
rate: 0.1
momentum: 0.0
