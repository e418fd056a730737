lr: 0.001
lr_source: borrowed
epochs: 2
batch_size: 64
seed: 0
loss: auto
val_fraction: 0.1
subset: null
tune:
- lr
clip_norm: null
label_smoothing: 0.0
patience: null
top_k: null
lr_scale: null
metric: null
init_from: null
device: cpu
precision: fp32
compile: false
cuda_graphs: false
deterministic: false
threads: 1
stack: auto
data_dir: data
output_dir: interrupted/tuned_head
checkpoint_seconds: 0
dry_run: false
alignment:
  every: 3
search:
  trials: null
limits:
  jobs: 10000
  parameters: 1000000000.0
  memory_mb: null
wandb:
  mode: disabled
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
  inner: FA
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
  error_at: output
  _target_: fa_runner.rules.Shallow
  name: shallow
dataset:
  standardize: true
  whiten_patches: 0
  flip: false
  crop: 0
  test_fraction: 0.2
  group: auto
  image_size: null
  _target_: fa_runner.data.csv
  path: reviews.csv
  target: label
  task: auto
  header: auto
  sheet: null
  decimal: auto
  thousands: auto
  day_first: null
  missing: null
  drop: []
  keep: []
  categories: []
  encoding: auto
  text_column: text
  tokenizer: null
  context: 128
  name: csv
optimizer:
  _target_: torch.optim.Adam
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  name: adam
model:
  _target_: fa_runner.models.hf
  arch: bert
  pretrained: true
  name: hf
scheduler:
  _target_: fa_runner.training.schedules.linear
  warmup: 0.0
  name: linear
preconditioner:
  name: none
