# @package _global_
# Meulemans et al. 2020, with the settings of their code for five layers of 256.
defaults:
  - override /mode: DTP
  - override /dataset: mnist
  - override /scheduler: constant

model:
  hidden: ${by_model:{mlp:[256,256,256,256,256]}}
  activation: ${by_model:{mlp:tanh}}
  init: ${by_model:{mlp:xavier}}
mode:
  # Their step of 0.2195 is on the gradient of the mean over 128 samples.
  nudge: ${by_mode:{DTP:1.715e-3}}
  noise: ${by_mode:{DTP:0.0837}}
  # The inverses learn at 1.96e-3.
  inverse_lr_scale: ${by_mode:{DTP:6.95}}
batch_size: 128
epochs: 100
val_fraction: 0.0833
