_target_: fa_runner.models.mlp
hidden: [500, 500]
activation: relu
output_activation: identity
norm: none
dropout: 0.0
zero_init: false
