_target_: fa_runner.models.resnet
depth: 32
width: 16
