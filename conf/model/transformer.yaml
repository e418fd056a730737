_target_: fa_runner.models.transformer
width: 64
depth: 2
heads: 4
# post up to a depth of 2, and pre beyond, where backprop would collapse under post.
norm: auto
dropout: 0.0
