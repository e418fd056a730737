_target_: fa_runner.models.resmlp
width: 32
# All weight matrices, with the first and the last.
depth: 8
activation: relu
