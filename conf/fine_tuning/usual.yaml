# @package _global_
# For every model that starts from published weights. docs/fine-tuning.md says how the values were
# chosen, and rates.yaml lists the rules that are `spoiling`.
vars:
  inputs: ${by_inputs:{running_text:running_text, tokens:tokens, images:images}}
  trained: ${if_set:model.lora, adapters, all}
  rule: ${by_rule:{MeZO:MeZO, spoiling:spoiling, default:other}}
  hidden_lr:
    tokens:
      all: {other: 5e-5, spoiling: 1e-7, MeZO: 1e-6}
      adapters:
        other: 1e-3
        spoiling: 1e-6
        MeZO: ${by_model_type:{gpt2:6e-2, distilbert:2e-3, default:3e-4}}
    running_text: ${vars.hidden_lr.tokens}
    images:
      all: {other: 1e-5, spoiling: 1e-8, MeZO: 1e-6}
      adapters: {other: 1e-3, spoiling: 1e-6, MeZO: 3e-4}
  output_lr:
    tokens: 1e-3
    running_text: 5e-5
    images: 5e-3
  optimizer_factor: ${by_optimizer:{sgd:20, nag:20, plain_sgd:${by_rule:{MeZO:1, default:200}}, default:1}}
  hidden_rate: >-
    ${times:${vars.optimizer_factor},${vars.hidden_lr.${vars.inputs}.${vars.trained}.${vars.rule}}}
  output_rate: ${times:${vars.optimizer_factor},${vars.output_lr.${vars.inputs}}}
  unset: ${by_mode:{}}
  # A language model's own output layer suits the rules that follow the gradient as it is.
  usual_output_rate:
    tokens: ${if_set:dataset.prompt, ${vars.unset}, ${vars.output_rate}}
    running_text: ${vars.unset}
    images: ${vars.output_rate}
  # Under MeZO, A takes a random walk, and the loss diverges as it grows.
  scale_of:
    adapters: ${by_rule:{MeZO:{*.lora_A:0}, default:null}}
    all: null
# Under shallow, lr is the output layer's rate.
lr: ${default_rate:${by_rule:{shallow:${vars.output_rate}, default:${vars.hidden_rate}}}}
output_lr: >-
  ${by_rule:{MeZO:${vars.unset}, shallow:${vars.unset}, spoiling:${vars.output_rate},
  default:${vars.usual_output_rate.${vars.inputs}}}}
lr_scale: ${vars.scale_of.${vars.trained}}
mode:
  head_init: ${by_mode:{AugLocal:model}}
batch_size: ${by_dataset:{text:8, default:${by_rule:{MeZO:8, default:16}}}}
epochs: 3
