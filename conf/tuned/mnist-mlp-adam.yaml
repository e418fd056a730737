# @package _global_
# Chosen on the validation split. Under ReLU, signals that never shrink drive the units off scale.
model:
  activation: ${by_mode:{DRTP:tanh, sDFA:tanh, F3:tanh, default:relu}}
lr: ${by_mode:{F3:1e-2, shallow:1e-2, predsim:1e-3, PEPITA:1e-3, default:3e-3}}
