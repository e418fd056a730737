# @package _global_
# One rule from each family, on a network so narrow that its hidden layers have to learn.
defaults:
  - override /dataset: digits

model:
  hidden: ${by_model:{mlp:[16,16,16]}}

hydra:
  sweeper:
    params:
      mode: BP,FA,DFA,local,PC,FF,NP,shallow
      seed: 0,1,2
