# @package _global_
# The small net of Lin et al. in 20 epochs instead of 100, which takes a higher rate that decays.
defaults:
  - override /mode: NDFA
  - override /dataset: cifar10
  - override /model: small_cnn
  - override /optimizer: adamw
  - override /tuned: null

dataset:
  crop: 4
lr: 5e-3
batch_size: 256
epochs: 20

hydra:
  sweeper:
    params:
      mode: BP,DFA,DKP,FDFA,predsim,NDFA
