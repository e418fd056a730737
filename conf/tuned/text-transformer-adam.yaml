# @package _global_
# Chosen on Tiny Shakespeare's validation split, for BP, DFA and shallow. Any text borrows them.
lr: ${by_rule:{BP:1e-2, shallow:3e-2, default:3e-3}}
