# @package _global_
# The winners of experiment=all_rules.
lr: ${by_rule:{KP:0.00293, DKP:0.00534, default:1e-3}}
lr_source: ${by_rule:{KP:tuned, DKP:tuned, default:borrowed}}
