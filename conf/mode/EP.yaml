_target_: fa_runner.rules.EP
steps: null
nudge: 2e-4
