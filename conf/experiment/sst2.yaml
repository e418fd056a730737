# @package _global_
# Sentiment through a prompt and LoRA. Give data_dir, a folder with train.tsv, dev.tsv and test.tsv.
# Each line of these has a sentence, a tab, and 0 or 1.
defaults:
  - override /mode: MeZO
  - override /dataset: csv
  - override /model: hf

model:
  arch: ${by_model:{hf:distilbert/distilroberta-base}}
  lora: ${by_model:{hf:8}}
dataset:
  path: ${data_dir}/train.tsv
  val_path: ${data_dir}/dev.tsv
  test_path: ${data_dir}/test.tsv
  header: false
  text_column: 0
  target: 1
  prompt: "{text} It was {label}."
  label_words: {0: terrible, 1: great}
# A step of MeZO learns one number, so it needs many more of them.
epochs: ${by_mode:{MeZO:3, default:1}}

hydra:
  sweeper:
    params:
      mode: untrained,shallow,BP,DFA,local,MeZO
