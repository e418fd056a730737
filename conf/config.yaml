defaults:
  - _self_
  - optimizer: adam
  - mode: DFA
  - model: mlp
  - scheduler: linear
  - dataset: digits
  - fine_tuning: null
  - preconditioner: none
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# From rates.yaml, if that has an entry for the data set, the model and the optimizer.
lr: ${default_rate:1e-3}
# For the table's caption. It follows from rates.yaml, but a file that sets lr may say published.
lr_source: null
epochs: 20
batch_size: 128
seed: 0
loss: auto
val_fraction: 0.1
subset: null
tune: [lr]
clip_norm: null
label_smoothing: 0.0
patience: null
top_k: null
lr_scale: null
# A run has this key only if it is set, as fine_tuning does.
output_lr: ${by_mode:{}}
metric: null
init_from: null

device: auto
precision: fp32
compile: false
cuda_graphs: false
deterministic: false
threads: null
stack: auto
parallel: data
micro_batches: null

data_dir: data
output_dir: null
checkpoint_seconds: 10
dry_run: false

alignment:
  every: 500
  samples: null

search:
  trials: null

limits:
  jobs: 10000
  parameters: 1e9
  memory_mb: null

wandb:
  mode: auto
  project: null
  entity: null
  tags: []

mode:
  distribution: he_uniform
  fan: in
  gain: 1.0
  seed: null
  taps: null
  tap_position: activation
  parts: null
  inner: auto
  layers: null
  backprop: []
  output: null
  noise_mean: 0.0
  noise_std: 0.0
  feedback_bits: null
  error_bits: null
  sparsity: 0.0
  bias_fraction_bits: null
  weight_bits: null
  weight_noise: 0.0
  share_feedback: false
  error_at: auto

dataset:
  standardize: true
  whiten_patches: 0
  flip: false
  crop: 0
  test_fraction: 0.2
  group: auto

hydra:
  output_subdir: null
  job:
    chdir: false
  sweep:
    dir: ${output_dir}
    subdir: .
