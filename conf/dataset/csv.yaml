# @package _global_
dataset:
  _target_: fa_runner.data.csv
  path: ???
  target: ???
  task: auto
  header: auto
  decimal: point
  drop: []
  keep: []
  encoding: utf-8-sig
epochs: 40
batch_size: 32
