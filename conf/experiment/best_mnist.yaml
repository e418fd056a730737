# @package _global_
# Our recipe for 784-1000-10 without augmentation, chosen on the validation split.
defaults:
  - override /dataset: mnist
  - override /preconditioner: kfac
  - override /tuned: null

model:
  hidden: ${by_model:{mlp:[1000]}}
  activation: ${by_model:{mlp:relu}}
  dropout: ${by_model:{mlp:${by_mode:{DRTP:0.0, default:0.2}}}}
batch_size: 200
epochs: 10

hydra:
  sweeper:
    params:
      mode: BP,FA,DFA,DRTP,shallow
      seed: 0,1,2
