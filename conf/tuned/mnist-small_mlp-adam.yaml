# @package _global_
# The winners of experiment=all_rules.
lr: >-
  ${by_rule:{DFA:0.00293, DRTP:0.00293, uSF:0.00293, frSF:0.00293, brSF:0.00293, F3:0.0099,
  predsim:0.00293, PC:0.00293, FF:0.00293, CwComp:0.0099, SoftHebb:0.155, NP:0.000422, MeZO:0.00293,
  shallow:0.155, default:0.00118}}
lr_source: >-
  ${by_rule:{BP:tuned, FA:tuned, DFA:tuned, sDFA:tuned, DRTP:tuned, noisyDFA:tuned, uSF:tuned,
  frSF:tuned, brSF:tuned, WM:tuned, F3:tuned, NDFA:tuned, FDFA:tuned, PEPITA:tuned, local:tuned,
  predsim:tuned, DTP:tuned, SoftHebb:tuned, NP:tuned, MeZO:tuned, shallow:tuned, default:borrowed}}
