# @package _global_
# Forward-Forward, with the settings of Löwe's code for three layers of 1,000. There the classifier
# has ten times the decay, and the rate falls linearly over the second half of 100 epochs.
defaults:
  - override /mode: FF
  - override /dataset: mnist
  - override /optimizer: sgd
  - override /scheduler: linear

dataset:
  standardize: false
model:
  hidden: ${by_model:{mlp:[1000,1000,1000]}}
  activation: ${by_model:{mlp:relu}}
  init: ${by_model:{mlp:fan_out}}
  zero_output: ${by_model:{mlp:true}}
mode:
  label: ${by_mode:{FF:first_inputs}}
  threshold: ${by_mode:{FF:1.0}}
  head_lr_scale: ${by_mode:{FF:10.0}}
optimizer:
  weight_decay: 3e-4
lr_scale: ${by_model:{mlp:{fc4:10}}}
batch_size: 100
epochs: 20
val_fraction: 0.1667
