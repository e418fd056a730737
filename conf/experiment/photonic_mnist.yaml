# @package _global_
# Filipovich et al., Optica 2022: DFA whose projection is as noisy as a photonic circuit's.
defaults:
  - override /mode: noisyDFA
  - override /dataset: mnist
  - override /optimizer: sgd
  - override /scheduler: constant

model:
  hidden: ${by_model:{mlp:[800,800]}}
  activation: ${by_model:{mlp:relu}}
batch_size: 64
epochs: 50
val_fraction: 0

hydra:
  sweeper:
    params:
      mode.noise_std: 0,0.618,1.28
