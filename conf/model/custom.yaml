# An nn.Module of your own. Pass its arguments as +model.key=value.
_target_: ???
