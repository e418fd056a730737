# @package _global_
defaults:
  - override /model: transformer

dataset:
  _target_: fa_runner.data.text
  path: ???
  tokenizer: null
  context: ${by_model:{hf:128, default:32}}
  encoding: auto
  test_fraction: 0.1
lr: ${default_rate:3e-3}
epochs: 4
batch_size: 16
mode:
  # Under DFA, a transformer learns much faster with one B than with a B for each tap.
  share_feedback: ${by_mode:{DFA:true, noisyDFA:true, sDFA:true, DRTP:true, F3:true, default:false}}
