import pytest
import torch
from loops import loop_on

CPU = torch.device("cpu")
SMALL = ("model.hidden=[9,9]", "epochs=2", "batch_size=400", "alignment.every=0")


def finish(loop):
    while not loop.finished:
        loop.advance()
    return loop.summary()["moved"]


def test_it_is_the_median_units_change_and_survives_resuming():
    whole, resumed = (loop_on(CPU, *SMALL) for _ in range(2))
    start = whole.parts.model.fc1.weight.detach().clone()
    for _ in range(5):
        whole.advance()
    resumed.load_state_dict(
        torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, whole.state_dict())
    )
    moved = finish(whole)
    end = whole.parts.model.fc1.weight.detach()
    shares = (end - start).norm(dim=1) / end.norm(dim=1).maximum(start.norm(dim=1))
    assert moved["fc1"] == pytest.approx(float(shares.median()), rel=1e-4)
    assert finish(resumed) == moved


@pytest.mark.parametrize(
    ("choice", "layers"),
    [("mode=BP", ["fc1", "fc2"]), ("mode=shallow", []), ("lr_scale={fc1:0}", ["fc2"])],
)
def test_only_hidden_layers_that_are_meant_to_learn_count(choice, layers):
    assert list(finish(loop_on(CPU, *SMALL, choice))) == layers


def test_softhebbs_row_says_that_its_filters_did_not_move(fa_run):
    outcome = fa_run("-m", *SMALL, "mode=BP,SoftHebb,shallow", "mode.rate=1e-5")
    unmoved = [row["mode"] for row in outcome.table if "weights unmoved" in row["remarks"]]
    assert unmoved == ["SoftHebb"]
