# @package _global_
# Journé et al. 2023, with their network and rates. Their classifier has 50 epochs at batch 64. Here
# it keeps the Hebbian epoch's batch of 10, and has 20 epochs.
defaults:
  - override /mode: SoftHebb
  - override /dataset: cifar10
  - override /model: hebb_cnn
  - override /scheduler: multistep

# The floor keeps its random filters, at the length of 1 towards which the rule takes them.
vars:
  filters: learned
  rates: {learned: [0.08, 0.005, 0.01], random: 0.0}
  gains: {learned: 25.0, random: 1.0}

dataset:
  flip: false
mode:
  sharpness: ${by_model:{hebb_cnn:${by_mode:{SoftHebb:[1.0,0.65,0.25]}}}}
  rate: ${by_model:{hebb_cnn:${by_mode:{SoftHebb:${vars.rates.${vars.filters}}}}}}
model:
  gain: ${by_model:{hebb_cnn:${vars.gains.${vars.filters}}}}
scheduler:
  milestones: ${by_scheduler:{multistep:[0.2,0.35,0.5,0.6,0.7,0.8,0.9]}}
  gamma: ${by_scheduler:{multistep:0.5}}
batch_size: 10
epochs: 21

hydra:
  sweeper:
    params:
      vars.filters: learned,random
