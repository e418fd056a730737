_target_: fa_runner.rules.EP
inner: BP
steps: null
nudge: 0.02
