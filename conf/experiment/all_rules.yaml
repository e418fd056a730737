# @package _global_
# Every rule on one network, with the same search for its rate. conf/rates.yaml holds the winners.
defaults:
  - override /dataset: mnist
  - override /model: small_mlp

hydra:
  sweeper:
    params:
      dataset: mnist,fashion_mnist
      mode: glob(*,exclude=untrained)
      lr: search
      seed: 0,1,2
