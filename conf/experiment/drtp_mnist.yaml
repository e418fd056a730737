# @package _global_
# Frenkel, Lefebvre and Bol (arXiv 1909.01311). The rates are those for one hidden layer.
defaults:
  - /protocol/frenkel
  - override /dataset: mnist
  - override /model: topology
  - override /scheduler: constant
  - override /tuned: null

dataset:
  standardize: false
batch_size: 60
epochs: 100
lr: ${by_mode:{FA:5e-4, sDFA:5e-4, shallow:1.5e-2, default:1.5e-4}}
lr_source: >-
  ${by_mode:{BP:published, FA:published, DFA:published, sDFA:published, DRTP:published, shallow:published,
  default:borrowed}}
