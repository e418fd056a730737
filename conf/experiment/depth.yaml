# @package _global_
# One or two rules of each family at four depths, with the same search for each rate.
defaults:
  - override /mode: PCALM
  - override /dataset: fashion_mnist
  - override /model: resmlp

batch_size: 128
epochs: 1
alignment:
  every: 100

hydra:
  sweeper:
    params:
      mode: BP,FA,DFA,DRTP,local,AugLocal,PC,PCALM,PEPITA,NP,shallow
      model.depth: 4,8,16,32
      lr: search
      seed: 0,1,2
      search.trials: 6
