_target_: fa_runner.models.vit
patch: 4
width: 64
depth: 4
heads: 4
dropout: 0.0
