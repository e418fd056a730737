# @package _global_
# For a model that starts from published weights. fa-run chooses this file or conv_net by its name.
vars:
  fine_tuning_lr: >-
    ${by_rule:{MeZO:1e-6, shallow:${by_dataset:{text:5e-5, default:1e-3}}, default:5e-5}}
lr: >-
  ${by_optimizer:{sgd:${times:20,${vars.fine_tuning_lr}}, nag:${times:20,${vars.fine_tuning_lr}},
  default:${vars.fine_tuning_lr}}}
batch_size: ${by_dataset:{text:8, default:16}}
epochs: 3
