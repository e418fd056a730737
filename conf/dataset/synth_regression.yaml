# @package _global_
dataset:
  _target_: fa_runner.data.synth_regression
  train_samples: 5000
  test_samples: 1000
  standardize: false
batch_size: 50
