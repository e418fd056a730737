# @package _global_
model:
  _target_: fa_runner.models.resmlp
  width: 32
  # All weight matrices, with the first and the last.
  depth: 8
  activation: relu
# Its weights are N(0, 1), so it needs larger steps than other models do.
lr: >-
  ${default_rate:${by_optimizer:{sgd:3.0, nag:3.0, plain_sgd:${by_mode:{MeZO:1.0, default:30.0}},
  muon:0.1, default:0.03}}}
