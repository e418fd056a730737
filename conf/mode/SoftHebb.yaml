_target_: fa_runner.rules.SoftHebb
unsupervised_epochs: 1
sharpness: 10.0
rate: 0.01
