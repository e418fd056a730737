# @package _global_
# Chosen on the validation split.
lr: >-
  ${by_rule:{F3:1e-2, shallow:1e-2, SoftHebb:3e-2, predsim:1e-3, PEPITA:1e-3, NP:1e-3,
  default:3e-3}}
lr_source: >-
  ${by_rule:{BP:tuned, FA:tuned, DFA:tuned, sDFA:tuned, DRTP:tuned, F3:tuned, shallow:tuned,
  DTP:tuned, SoftHebb:tuned, NP:tuned, MeZO:tuned, default:borrowed}}
