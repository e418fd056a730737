_target_: fa_runner.rules.DFA
