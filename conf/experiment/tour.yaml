# @package _global_
# One rule from each family, on a network so narrow that its hidden layers have to learn.
# Each rate is the best of 0.001, 0.003, 0.01, … on the validation split, over the three seeds.
defaults:
  - override /dataset: digits
  - override /tuned: null

model:
  hidden: ${by_model:{mlp:[16,16,16]}}
lr: ${by_mode:{local:0.1, shallow:10.0, default:1e-2}}
lr_source: >-
  ${by_mode:{BP:tuned, FA:tuned, DFA:tuned, local:tuned, NP:tuned, shallow:tuned, default:borrowed}}

hydra:
  sweeper:
    params:
      mode: BP,FA,DFA,local,PC,FF,NP,shallow
      seed: 0,1,2
