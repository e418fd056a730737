# @package _global_
# Nøkland and Eidnes 2019, with the settings of their code for three layers of 1024, unaugmented.
defaults:
  - override /mode: local
  - override /dataset: mnist
  - override /scheduler: stepwise

model:
  hidden: ${by_model:{mlp:[1024,1024,1024]}}
  norm: ${by_model:{mlp:batch}}
  activation: ${by_model:{mlp:${by_mode:{predsim:leaky_relu, default:relu}}}}
  dropout: ${by_model:{mlp:0.1}}
  input_dropout: ${by_model:{mlp:false}}
  zero_output: ${by_model:{mlp:true}}
scheduler:
  after: ${by_scheduler:{stepwise:[50,75,89,94]}}
  gamma: ${by_scheduler:{stepwise:0.25}}
batch_size: 128
epochs: 100
val_fraction: 0

hydra:
  sweeper:
    params:
      mode: local,predsim
