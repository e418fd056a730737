# @package _global_
# Chosen on the validation split.
lr: 3e-3
