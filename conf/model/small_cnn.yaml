_target_: fa_runner.models.small_cnn
activation: relu
norm: batch
dropout: 0.0
init: default
