# @package _global_
# Pinchetti et al., with the settings of pcx for 784-128-128-128-10. Its pixels lie in [-1, 1] and
# ours are standardised, and our cosine has no climb at its start and ends at 0.
defaults:
  - override /mode: PC
  - override /dataset: mnist
  - override /optimizer: adamw
  - override /scheduler: cosine

model:
  hidden: ${by_model:{mlp:[128,128,128]}}
  activation: ${by_model:{mlp:gelu}}
mode:
  steps: ${by_mode:{PC:8}}
  rate: ${by_mode:{PC:0.0105}}
  momentum: ${by_mode:{PC:0.65}}
optimizer:
  weight_decay: 3.6e-4
  # pcx's loss is 5 times the mean squared error, and its epsilon is 1e-8.
  eps: ${by_optimizer:{adamw:2e-9}}
loss: mse
batch_size: 128
epochs: 25
val_fraction: 0

hydra:
  sweeper:
    params:
      mode: BP,PC,EP
