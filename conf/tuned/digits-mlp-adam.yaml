# @package _global_
# Chosen on the validation split.
lr: ${by_mode:{DRTP:1e-2, predsim:1e-2, PEPITA:1e-2, default:3e-3}}
