# @package _global_
# Frenkel, Lefebvre and Bol (arXiv 1909.01311), with one hidden layer.
defaults:
  - /protocol/frenkel
  - override /dataset: cifar10
  - override /model: topology
  - override /scheduler: constant
  - override /tuned: null

dataset:
  flip: false
batch_size: 100
epochs: 200
# The authors' rates for FA, DFA and shallow are not known, and these are untuned.
lr: ${by_mode:{sDFA:5e-5, DRTP:1.5e-4, shallow:1.5e-4, default:1.5e-5}}
lr_source: ${by_mode:{BP:published, sDFA:published, DRTP:published, default:borrowed}}
