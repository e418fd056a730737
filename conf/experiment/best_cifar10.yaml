# @package _global_
# Our recipe: one network and one schedule for every rule. docs/results.md says how it was chosen.
defaults:
  - override /dataset: cifar10
  - override /model: wide_cnn
  - override /optimizer: muon

dataset:
  whiten_patches: 5
  crop: 3
model:
  channels: ${by_model:{wide_cnn:[128,256]}}
  hidden: ${by_model:{wide_cnn:[1024]}}
mode:
  # After the pooling, so that B is the same for the positions that are averaged.
  tap_position: input
  head_inputs: ${by_mode:{local:4096}}
  # At PC's default, the weights come to rely on the states' moves, which a prediction lacks.
  rate: ${by_mode:{PC:0.02}}
optimizer:
  conv_only: ${by_optimizer:{muon:true}}
  weight_decay: ${by_mode:{KP:1.0, default:0.1}}
# DRTP's signal never shrinks, and at the full rate it spoils the filters and the norms.
lr_scale: ${by_model:{wide_cnn:${by_mode:{DRTP:{conv*:0.1, norm*:0}, default:null}}}}
label_smoothing: 0.1
batch_size: 125
epochs: 30

hydra:
  sweeper:
    params:
      mode: BP,FA,DFA,DRTP,local,NDFA,CwComp,PC,shallow
