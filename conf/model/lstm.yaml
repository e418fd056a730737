_target_: fa_runner.models.lstm
width: 128
depth: 1
peepholes: false
init: default
