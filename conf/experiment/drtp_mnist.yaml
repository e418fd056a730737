# @package _global_
# Frenkel, Lefebvre and Bol (arXiv 1909.01311). The rates are those for one hidden layer.
defaults:
  - /protocol/frenkel
  - override /dataset: mnist
  - override /model: topology
  - override /scheduler: constant

dataset:
  standardize: false
batch_size: 60
epochs: 100
