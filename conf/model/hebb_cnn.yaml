_target_: fa_runner.models.hebb_cnn
width: 96
gain: 25.0
dropout: 0.5
