# @package _global_
# Chosen on the validation split.
lr: ${by_rule:{DFA:3e-3, CwComp:3e-3, shallow:3e-3, default:1e-3}}
lr_source: >-
  ${by_rule:{BP:tuned, FA:tuned, DFA:tuned, DRTP:tuned, shallow:tuned, default:borrowed}}
