# @package _global_
# Chosen on the validation split, for BP, DFA and shallow.
lr: ${by_rule:{BP:1e-2, shallow:3e-2, default:3e-3}}
lr_source: ${by_rule:{BP:tuned, DFA:tuned, shallow:tuned, default:borrowed}}
