# @package _global_
# Sanfiz and Akrout (arXiv 2108.13446), with the settings of BioTorch's ResNet-20 benchmark for FA.
defaults:
  - override /dataset: cifar10
  - override /model: resnet20
  - override /scheduler: multistep

mode:
  distribution: xavier
dataset:
  crop: 4
optimizer:
  weight_decay: 1e-4
scheduler:
  milestones: ${by_scheduler:{multistep:[0.4,0.6,0.8]}}
batch_size: 128
epochs: 250

hydra:
  sweeper:
    params:
      mode: BP,FA,DFA,uSF,brSF,frSF
