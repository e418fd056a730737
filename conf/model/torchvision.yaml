_target_: fa_runner.models.torchvision_model
arch: resnet18
pretrained: false
lora: null
lora_targets: null
