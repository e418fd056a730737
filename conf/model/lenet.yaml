_target_: fa_runner.models.lenet
activation: relu
dropout: 0.0
init: default
zero_init: false
freeze_conv: false
