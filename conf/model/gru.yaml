_target_: fa_runner.models.gru
width: 128
depth: 1
init: default
