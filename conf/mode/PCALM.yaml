_target_: fa_runner.rules.PCALM
steps: null
rate: auto
dual_rate: 1.0
