# A torch Dataset of your own. Pass its arguments as +dataset.key=value.
_target_: ???
task: auto
workers: 0
ignore_label: null
