# @package _global_
# Every rule on one network, with the same search for its rate. conf/rates.yaml holds the winners.
defaults:
  - override /dataset: mnist
  - override /model: small_mlp

hydra:
  sweeper:
    params:
      dataset: mnist,fashion_mnist
      mode: glob(*)
      lr: tag(log,interval(3e-4,3e-1))
      seed: 0,1,2
      search.trials: 8
