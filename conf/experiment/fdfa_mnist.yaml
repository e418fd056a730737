# @package _global_
# Bacho and Chu 2024, with the settings of their code for 784-800-800-10. They scale the pixels to
# [-1, 1]; batch normalisation after the first layer makes that the same as standardising them.
defaults:
  - override /mode: FDFA
  - override /dataset: mnist
  - override /scheduler: stepwise

model:
  hidden: ${by_model:{mlp:[800,800]}}
  activation: ${by_model:{mlp:relu}}
  norm: ${by_model:{mlp:batch}}
batch_size: 64
epochs: 100
val_fraction: 0

hydra:
  sweeper:
    params:
      mode: FDFA,DFA
