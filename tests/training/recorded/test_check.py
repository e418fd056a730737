"""The one tolerance: rounding passes, and a small fault does not."""

from types import SimpleNamespace

import pytest
import torch

from fa_runner.training.recorded.check import Check, Unrecordable

PARTS = SimpleNamespace(bf16=False, tf32=False, device=torch.device("cpu"))


def compare(recording, other, weight):
    before = weight.clone()
    check = Check(PARTS, recording, [weight], [])
    try:
        check.require_same(check.outcome_of(other), check.outcome_of(recording), "they differ")
    finally:
        assert weight.equal(before)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize(
    "faulty",
    [lambda w: [1.01 * w], lambda w: [w.flip(0)], lambda w: [w.mul_(2) / 2]],
    ids=["by a hundredth", "order", "state"],
)
def test_a_fault_is_refused_at_any_scale(faulty, scale):
    with pytest.raises(Unrecordable, match="they differ"):
        compare(lambda w: [w], faulty, scale * torch.linspace(1, 2, 100))


def test_a_result_that_is_all_rounding_may_differ_wholly():
    def centred_sums(w):
        return [(w - w.mean(0)).sum(0)]

    weight = torch.randn(64, 50, generator=torch.Generator().manual_seed(0))
    assert not centred_sums(weight)[0].allclose(centred_sums(weight.flip(0))[0], 0.5, 0)
    compare(centred_sums, lambda w: centred_sums(w.flip(0)), weight)


def test_a_unit_may_fall_on_the_other_side_of_its_kink():
    compare(lambda w: [(w > 1).float()], lambda w: [(w >= 1).float()], torch.tensor([1.0, 2.0]))
