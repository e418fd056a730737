_target_: fa_runner.models.resnet
depth: 20
width: 16
