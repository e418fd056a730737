# @package _global_
# K-FAC at its defaults against the best of five Adam rates. Adam does seven epochs in about the
# time that K-FAC takes for three.
defaults:
  - override /dataset: mnist

vars:
  adam_lr: 3e-3
model:
  hidden: ${by_model:{mlp:[1000]}}
  activation: ${by_model:{mlp:relu}}
lr: ${by_preconditioner:{none:${vars.adam_lr}, kfac:${oc.select:vars.kfac_lr}}}
lr_source: borrowed
batch_size: 200
epochs: 3

hydra:
  sweeper:
    params:
      mode: BP,FA,DFA,DRTP
      preconditioner: none,kfac
      epochs: 3,7
      vars.adam_lr: 3e-4,1e-3,3e-3,1e-2,3e-2
