# @package _global_
dataset:
  _target_: fa_runner.data.csv
  path: ???
  target: ???
  task: auto
  header: auto
  sheet: null
  decimal: auto
  thousands: auto
  day_first: null
  missing: null
  drop: []
  keep: []
  encoding: auto
epochs: 40
batch_size: 32
