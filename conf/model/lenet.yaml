_target_: fa_runner.models.lenet
activation: relu
dropout: 0.0
zero_init: false
freeze_conv: false
