_target_: fa_runner.rules.PredSim
sim_share: 0.99
head_inputs: 2048
update_in_forward: auto
