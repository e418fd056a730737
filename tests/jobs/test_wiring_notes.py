"""A sweep says little of its wiring, and a dry run all of it."""

SWEEP = ("-m", "mode=BP,FA,DFA,DRTP", "model.width=4", "model.depth=2,3", "batch_size=9999")


def before_training(outcome):
    return outcome.out[: outcome.out.index("BP-digits")].splitlines()


def test_a_sweep_names_only_the_layers_that_do_not_learn_by_their_rule(fa_run):
    lines = before_training(fa_run(*SWEEP, "mode.taps=[act2]"))
    assert [line for line in lines if line.startswith("Under")] == [
        "Under DFA, DRTP, up to 2 of 4 layers will learn by the inner rule, FA."
    ]
    assert len(lines) <= 4


def test_a_dry_run_lists_every_layer(fa_run):
    listed = fa_run("-m", "mode=FA,DFA", "model.width=4", "model.depth=14", "dry_run=true").out
    assert all(f"DFA at tap act{n}" in listed and f"FA from fc{n + 1}" in listed for n in (1, 14))
