_target_: sign_perturbation.SignNP
epsilon: 1e-3
