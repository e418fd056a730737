_target_: fa_runner.models.cnn
channels: [32, 64]
hidden: [1000]
kernel: 3
activation: relu
norm: batch
dropout: 0.0
init: default
zero_init: false
freeze_conv: false
