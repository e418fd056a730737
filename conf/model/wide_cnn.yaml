_target_: fa_runner.models.wide_cnn
channels: [64, 256]
hidden: [512]
first_pool: 4
kernel: 3
activation: relu
norm: batch
dropout: 0.0
init: default
zero_init: false
freeze_conv: false
