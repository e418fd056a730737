_target_: fa_runner.models.mlp
hidden: [500, 500]
# Either of these replaces hidden, and takes the other from it.
width: null
depth: null
# On these sets every rule learns under tanh. ReLU leaves sDFA and DRTP behind shallow.
activation: >-
  ${by_dataset:{digits:tanh, mnist:tanh, fashion_mnist:tanh, synth_regression:tanh, default:relu}}
output_activation: identity
norm: none
dropout: 0.0
input_dropout: true
bias: true
init: default
zero_init: false
zero_output: false
