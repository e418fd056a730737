_target_: fa_runner.rules.shallow.Untrained
