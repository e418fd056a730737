_target_: fa_runner.models.topology
spec: FC_1000_FC_10
activation: tanh
output_activation: identity
dropout: 0.0
init: default
zero_init: false
freeze_conv: false
