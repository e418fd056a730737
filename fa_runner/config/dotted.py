"""Keys such as `model.hidden: [2]` in a YAML file, which mean what they do on the command line."""

from typing import Any

from fa_runner.errors import SetupError
from fa_runner.store.format import GROUPS

# The keys of these mappings are names, which may have dots of their own.
_BY_NAME = ("mode.layers", "lr_scale", "hydra.sweeper.params", "hydra.job.env_set")


def nested(content: dict[Any, Any], package: str = "") -> dict[Any, Any]:
    """`package` is where the content will stand in the config."""
    tree: dict[Any, Any] = {}
    for key, value in content.items():
        path = f"{package}.{key}" if package else str(key)
        head, dot, rest = str(key).partition(".")
        if dot:
            key, value, path = head, {rest: value}, path.removesuffix(f".{rest}")
        # Below an option of a group, a mapping is the target's own business.
        ours = dot or path in (*GROUPS, "vars") or path.partition(".")[0] == "hydra"
        if isinstance(value, dict) and ours and path not in _BY_NAME:
            value = nested(value, path)
        tree[key] = _merged(tree[key], value, path) if key in tree else value
    return tree


def _merged(first: Any, second: Any, path: str) -> Any:
    if not (isinstance(first, dict) and isinstance(second, dict)):
        if path in GROUPS:
            raise SetupError(
                f"{path} must be chosen: list `- override /{path}: <name>` in defaults."
            )
        raise SetupError(f"{path} is given twice.")
    shared = {k: _merged(first[k], v, f"{path}.{k}") for k, v in second.items() if k in first}
    return first | second | shared
