# @package _global_
# Sakana AI's PC-ALM, with the settings of its code at a width and a depth of 32.
defaults:
  - override /mode: PCALM
  - override /dataset: fashion_mnist
  - override /model: resmlp
  - override /scheduler: constant

model:
  depth: ${by_model:{resmlp:32}}
mode:
  steps: ${by_mode:{PC:64, PCALM:64}}
  rate: ${by_mode:{PC:0.234, PCALM:0.234}}
optimizer:
  # Their loss, half the squared error, is 5 times our mean one. Their epsilon is 1e-8.
  eps: ${by_optimizer:{adam:2e-9}}
loss: mse
batch_size: 64
epochs: 1
val_fraction: 0

hydra:
  sweeper:
    params:
      mode: BP,PC,PCALM
