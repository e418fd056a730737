# @package _global_
# Our recipe for Tiny Shakespeare; give dataset.path. docs/results.md says how it was chosen.
defaults:
  - override /mode: local
  - override /dataset: text
  - override /model: gru

model:
  depth: ${by_model:{gru:2}}
batch_size: 32
epochs: 4

hydra:
  sweeper:
    params:
      mode: BP,DFA,local,shallow
