# @package _global_
# Chosen on the validation split.
lr: ${by_rule:{DRTP:1e-2, predsim:1e-2, PEPITA:1e-2, SoftHebb:1e-2, default:3e-3}}
lr_source: >-
  ${by_rule:{BP:tuned, FA:tuned, DFA:tuned, sDFA:tuned, DRTP:tuned, shallow:tuned, predsim:tuned,
  PEPITA:tuned, DTP:tuned, SoftHebb:tuned, NP:tuned, MeZO:tuned, default:borrowed}}
