# @package _global_
# Learned feedback approaches the weights only through a decay that both share.
defaults:
  - override /optimizer: adamw

mode:
  _target_: fa_runner.rules.DKP
