# @package _global_
# The winners of experiment=all_rules.
lr: >-
  ${by_rule:{sDFA:0.00534, DRTP:0.00534, frSF:0.00293, F3:0.0099, FDFA:0.000422, PC:0.000422,
  DTP:0.000422, CwComp:0.00534, SoftHebb:0.107, NP:0.000422, MeZO:0.00293, shallow:0.0528,
  default:0.00118}}
lr_source: >-
  ${by_rule:{BP:tuned, FA:tuned, DFA:tuned, sDFA:tuned, DRTP:tuned, noisyDFA:tuned, uSF:tuned,
  frSF:tuned, brSF:tuned, WM:tuned, F3:tuned, NDFA:tuned, FDFA:tuned, PEPITA:tuned, local:tuned,
  predsim:tuned, DTP:tuned, SoftHebb:tuned, NP:tuned, MeZO:tuned, shallow:tuned, default:borrowed}}
