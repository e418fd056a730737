_target_: clipped_dfa.ClippedDFA
limit: 0.5
