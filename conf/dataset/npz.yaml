_target_: fa_runner.data.npz
path: ???
task: auto
layout: auto
splits: null
ignore_label: null
vocabulary: null
