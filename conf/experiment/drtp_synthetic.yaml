# @package _global_
# The two synthetic tasks of Frenkel, Lefebvre and Bol (arXiv 1909.01311).
defaults:
  - /protocol/frenkel
  - override /dataset: synth_classification
  - override /scheduler: constant

dataset:
  standardize: false
model:
  hidden: ${by_model:{mlp:${by_dataset:{synth_regression:[100,100], default:[500,500]}}}}
  activation: ${by_model:{mlp:tanh}}
  output_activation: ${by_model:{mlp:${by_dataset:{synth_regression:tanh, default:identity}}}}
  zero_init: ${by_model:{mlp:${by_mode:{BP:false, shallow:false, default:true}}}}
loss: ${by_dataset:{synth_regression:mse, default:bce}}
mode:
  # As in the protocol, but the gradient of the squared error has a factor of 2.
  gain: >-
    ${by_mode:{DFA:${times:${batch_size},${by_dataset:{synth_regression:5, default:10}}},
    sDFA:${batch_size}, DRTP:${batch_size}, default:1}}
batch_size: 50
epochs: 500
alignment:
  every: 100

hydra:
  sweeper:
    params:
      dataset: synth_regression,synth_classification
