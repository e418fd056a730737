_target_: fa_runner.rules.AugLocal
head_depth: 1
shared_readout: auto
head_init: auto
update_in_forward: auto
