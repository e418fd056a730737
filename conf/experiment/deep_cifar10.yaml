# @package _global_
# ResNet-32 in four parts, against backprop. docs/results.md says how the recipe was chosen.
defaults:
  - override /mode: AugLocal
  - override /dataset: cifar10
  - override /model: resnet32
  - override /optimizer: muon

vars:
  checkpoint: false
mode:
  checkpoint: ${by_mode:{BP:${vars.checkpoint}}}
  parts: ${by_mode:{DFA:4, DRTP:4, local:4, AugLocal:4, default:null}}
  head_depth: ${by_mode:{AugLocal:3}}
dataset:
  whiten_patches: 5
  crop: 2
optimizer:
  weight_decay: 0.1
scheduler:
  warmup: 0.05
label_smoothing: 0.1
batch_size: 125
epochs: 10

hydra:
  sweeper:
    params:
      mode: BP,shallow,DFA,DRTP,local,AugLocal
      vars.checkpoint: false,true
