"""Config keys that came after the first release, with the value that changes nothing.

At that value a key is left out of a run's name, so that old folders go on.
"""

from typing import Any

ADDED_KEYS: dict[str, Any] = {
    "mode.share_feedback": False,
    "mode.error_at": "output",
    "model.input_dropout": True,
    "model.bias": True,
    "model.init": "default",
    "model.zero_output": False,
}
