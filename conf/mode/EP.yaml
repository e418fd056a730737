_target_: fa_runner.rules.EP
steps: null
nudge: auto
