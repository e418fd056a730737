# @package _global_
# Dellaferrera and Kreiman 2022, with the settings of their code for 784-1024-10.
defaults:
  - override /mode: PEPITA
  - override /dataset: mnist
  - override /optimizer: sgd
  - override /scheduler: stepwise

dataset:
  standardize: false
model:
  hidden: ${by_model:{mlp:[1024]}}
  activation: ${by_model:{mlp:relu}}
  dropout: ${by_model:{mlp:0.1}}
  input_dropout: ${by_model:{mlp:false}}
  bias: ${by_model:{mlp:false}}
  init: ${by_model:{mlp:he_uniform}}
scheduler:
  after: ${by_scheduler:{stepwise:[60,90]}}
  gamma: ${by_scheduler:{stepwise:0.1}}
batch_size: 64
epochs: 100
val_fraction: 0
