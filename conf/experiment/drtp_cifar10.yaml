# @package _global_
# Frenkel, Lefebvre and Bol (arXiv 1909.01311), with one hidden layer.
defaults:
  - /protocol/frenkel
  - override /dataset: cifar10
  - override /model: topology
  - override /scheduler: constant

dataset:
  flip: false
batch_size: 100
epochs: 200
