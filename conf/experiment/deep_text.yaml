# @package _global_
# A transformer of 12 blocks in four parts, against backprop. Give dataset.path, Tiny Shakespeare.
# docs/results.md says how the recipe was chosen.
defaults:
  - override /mode: AugLocal
  - override /dataset: text
  - override /model: transformer
  - override /optimizer: muon

vars:
  checkpoint: false
mode:
  checkpoint: ${by_mode:{BP:${vars.checkpoint}}}
  parts: ${by_mode:{DFA:4, DRTP:4, local:4, AugLocal:4, default:null}}
  # Two of the model's blocks, since attention and the MLP count apart.
  head_depth: ${by_mode:{AugLocal:4}}
  head_init: ${by_mode:{AugLocal:model}}
model:
  depth: ${by_model:{transformer:12}}
dataset:
  context: 64
scheduler:
  warmup: 0.05
batch_size: 24
epochs: 3

hydra:
  sweeper:
    params:
      mode: BP,shallow,DFA,DRTP,local,AugLocal
      vars.checkpoint: false,true
