_target_: fa_runner.models.resnet
depth: 56
width: 16
