# @package _global_
# The network and rules of Sanfiz and Akrout (arXiv 2108.13446). The optimizer's settings are ours.
defaults:
  - override /dataset: mnist
  - override /model: lenet
  - override /scheduler: multistep

vars:
  tuned_rates: false
mode:
  distribution: xavier
epochs: 100

hydra:
  sweeper:
    params:
      mode: BP,FA,DFA,uSF,brSF,frSF
