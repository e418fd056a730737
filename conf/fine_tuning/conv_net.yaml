# @package _global_
# Conv nets with batch norm barely move at a transformer's rate. These were chosen on validation,
# for a ResNet-18.
defaults:
  - usual

vars:
  fine_tuning_lr: ${by_rule:{MeZO:1e-6, shallow:1e-2, default:1e-3}}
