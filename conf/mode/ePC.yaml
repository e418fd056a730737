_target_: fa_runner.rules.EPC
steps: 5
rate: auto
