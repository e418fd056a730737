# @package _global_
dataset:
  _target_: fa_runner.data.csv
  path: ???
  val_path: null
  test_path: null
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
  categories: []
  encoding: auto
  text_column: null
  tokenizer: null
  context: 128
  prompt: null
  label_words: null
epochs: 40
batch_size: 32
