"""Every rule, with its own default options and rate, on eight networks through fa-run.

Each cell learns clearly, is refused by name, or is listed here as weak by the rule's nature.
"""

import numpy as np
import pandas as pd
import pytest
from nets import ALL_MODES

pytestmark = pytest.mark.zoo

TABLE = "dataset=csv dataset.path=table.csv dataset.target=y"
SHALLOW = "model.hidden=[64,64]"
DEEP = "model.width=64 model.depth=12"
# The images are digits, where the MLPs have tanh. On the table they have ReLU.
NETWORKS = {
    "mlp": SHALLOW,
    "deep mlp": DEEP,
    "cnn": "model=cnn model.channels=[12,16] model.hidden=[64]",
    "resnet": "model=resnet20 model.depth=8 model.width=10",
    "transformer": "model=transformer model.width=32",
    "lstm": "model=lstm model.width=32 model.depth=2",
    "table, mlp": f"{TABLE} {SHALLOW}",
    "table, deep mlp": f"{TABLE} {DEEP}",
}
# Validation accuracies in percent. Guessing gives 10 on the digits, and 33 on the table.
FLOORS = {"digits": 45, "csv": 60}
BACKPROPS_FLOOR = 80
LUCKY_GUESSES = {"digits": 15, "csv": 38}

REFUSED = {
    ("FF", "resnet"): "no meaning for tokens, sequences or skip connections",
    ("FF", "transformer"): "no meaning for tokens, sequences or skip connections",
    ("FF", "lstm"): "no meaning for tokens, sequences or skip connections",
    ("SoftHebb", "lstm"): "applied once in a pass",
}
# Twelve ReLU layers are at the edge of what EP can settle.
MAY_STOP = {("EP", "table, deep mlp"): "do not come to rest"}

# The lower floors. None is a cell that may end at chance, which the table then has to say.
BY_NATURE = {
    # Their signal never shrinks and is much the same for all classes, so it drives units off scale.
    "sDFA": {"deep mlp": None, "transformer": None, "lstm": None, "table, deep mlp": None},
    "DRTP": {"deep mlp": None, "transformer": 20, "lstm": 25, "table, deep mlp": None},
    # Its noise is as large as the largest error, and is added at every step.
    "noisyDFA": {"lstm": None},
    # The error enters at the input alone, and is not known to serve more than a few layers.
    "PEPITA": {
        "deep mlp": 18,
        "resnet": 30,
        "transformer": 18,
        "lstm": 18,
        "table, deep mlp": None,
    },
    # Its hidden layers never see a label, so it scores as random features do.
    "SoftHebb": {"resnet": 30, "transformer": 35, "table, deep mlp": None},
    # One number in a step has to teach all weights. It is meant for fine-tuning.
    "MeZO": dict.fromkeys(NETWORKS) | {"mlp": 35, "deep mlp": 35},
    # It moves all steps of a sequence at once, and gets one number back for them.
    "NP": {"lstm": 35},
    # Its heads read each step alone, and the early ones have seen little of the image.
    "predsim": {"lstm": 40},
    # It is the floor of the others.
    "shallow": {"transformer": 35, "lstm": 25, "table, deep mlp": 40},
}


@pytest.fixture
def table(tmp_path):
    """Its classes depend on the first columns and a category, and not linearly."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(1500, 5))
    colour = generator.choice(["red", "green", "blue"], len(x))
    y = pd.qcut(x[:, 0] + np.abs(x[:, 1]) + (colour == "red"), 3, labels=["low", "mid", "high"])
    frame = pd.DataFrame((x * [1, 10, 0.1, 1, 100] + 50).round(4)).add_prefix("f")
    frame.assign(colour=colour, y=y).to_csv(tmp_path / "table.csv", index=False)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("mode", ALL_MODES)
def test_a_rule_learns_at_its_defaults_or_says_why_not(fa_run, table, mode, network):
    command = (f"mode={mode}", *NETWORKS[network].split(), "epochs=20", "alignment.every=0")
    if cause := REFUSED.get((mode, network)):
        assert cause in fa_run.error(*command)
        return
    outcome = fa_run(*command)
    if outcome.status and (cause := MAY_STOP.get((mode, network))):
        assert cause in outcome.results[0]["error"]
        return
    result = outcome.result
    usual = BACKPROPS_FLOOR if mode == "BP" else FLOORS[result["dataset"]]
    floor = BY_NATURE.get(mode, {}).get(network, usual)
    assert result["status"] == "finished"
    is_marked = "at chance" in outcome.table[0]["remarks"]
    if floor is None:
        assert is_marked or result["test_accuracy"] > LUCKY_GUESSES[result["dataset"]]
    else:
        assert result["val_accuracy"] > floor
        assert not is_marked


@pytest.mark.parametrize("model", ["cnn", "resnet20", "transformer", "lstm"])
def test_a_network_for_images_or_sequences_refuses_a_table(fa_run, table, model):
    assert "Use model=mlp" in fa_run.error(*TABLE.split(), f"model={model}")
