_target_: fa_runner.models.transformer
width: 64
depth: 2
heads: 4
norm: post
dropout: 0.0
