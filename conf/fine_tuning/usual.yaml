# @package _global_
# For every model that starts from published weights. A new output layer has the same rate under
# every rule but MeZO. The rates were chosen on validation, for ResNet-18, DINOv2 and DistilBERT.
vars:
  feature_lr: ${by_inputs:{running_text:5e-5, tokens:5e-5, images:1e-5}}
  new_output_lr: ${by_inputs:{running_text:5e-5, tokens:1e-3, images:5e-3}}
  fine_tuning_lr: ${by_rule:{MeZO:1e-6, shallow:${vars.new_output_lr}, default:${vars.feature_lr}}}
  optimizer_factor: ${by_optimizer:{sgd:20, nag:20, plain_sgd:${by_rule:{MeZO:1, default:200}}, default:1}}
  # A language model keeps its output layer, and under shallow lr is the output layer's rate.
  output_lr: >-
    ${by_rule:{MeZO:${by_mode:{}}, shallow:${by_mode:{}},
    default:${times:${vars.optimizer_factor},${vars.new_output_lr}}}}
lr: ${default_rate:${times:${vars.optimizer_factor},${vars.fine_tuning_lr}}}
output_lr: >-
  ${by_inputs:{running_text:${by_mode:{}}, tokens:${vars.output_lr}, images:${vars.output_lr}}}
batch_size: ${by_dataset:{text:8, default:16}}
epochs: 3
