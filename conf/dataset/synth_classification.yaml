# @package _global_
dataset:
  _target_: fa_runner.data.synth_classification
  train_samples: 25000
  test_samples: 5000
batch_size: 50
