"""A pipeline's ranks train as one process does."""

import json
import re
import signal
import time

import numpy as np
import pytest
import torch
from commands import (
    QUICK,
    USER_CONF,
    Outcome,
    on_ranks,
    on_two_ranks,
    read_checkpoint,
    read_metrics,
)
from nets import assert_same, in_zoo
from safetensors.torch import load_file
from tiny_published import HF, LAYERS, TABLE, save_text_model, save_tokenizer, write_table

import fa_runner
from fa_runner.store.checkpoints import load_verified

OWN = ["--config-dir", USER_CONF]
PADDED = ["dataset=custom", "dataset._target_=user_code.sentences", "+dataset.length=7"]
PADDED += ["model=custom", "model._target_=in_stages.Tagger", "batch_size=8", "dataset.group=none"]
FUNCTIONAL = ["model=custom", "model._target_=in_stages.Functional"]
FAILING = ["model=custom", "model._target_=in_stages.Failing"]
JITTERED = ["dataset=custom", "dataset._target_=in_stages.jittered", "+dataset.workers=0"]
DEEP = ["model.hidden=[24,24,24,24]"]
TEXT = ["dataset=text", "dataset.path=words.txt", "dataset.context=8", "model=transformer"]
TEXT += ["model.depth=3", "model.width=16", "model.dropout=0.1", "batch_size=8"]


@pytest.fixture
def pipeline(fa_run, tmp_path):
    """Runs a command on forked ranks, and gives the first rank's outcome with all statuses."""
    np.savetxt("words.txt", np.random.default_rng(0).integers(1000, size=1800), "%d", newline=" ")

    def run(ranks, *arguments, into="piped", **environment):
        given = {argument.partition("=")[0] for argument in arguments}
        usual = [word for word in QUICK if word.partition("=")[0] not in given]
        words = [*usual, *arguments, "parallel=pipeline", f"output_dir={into}"]
        processes = on_ranks(ranks, *words, **environment)
        first, *others = (process.wait() for process in processes)
        outcome = Outcome(first.status, first.out, first.err, tmp_path / into)
        outcome.others = others
        return outcome

    return run


def own_rule(name):
    return ["mode=DFA", f"mode._target_=in_stages.{name}"]


def pairs_of(piped, alone):
    def rules(result):
        return result["mode"], result["config"]["mode"]["inner"]

    return zip(sorted(piped.results, key=rules), sorted(alone.results, key=rules), strict=True)


def assert_same_runs(piped, alone, tolerance=1e-5):
    assert piped.status == alone.status == 0, piped.err + alone.err
    assert len(piped.results) == len(alone.results) > 0
    for ours, theirs in pairs_of(piped, alone):
        for part in ("model", "best_model", "rule"):
            found, expected = (read_checkpoint(result)[part] for result in (ours, theirs))
            assert_same(found, expected, tolerance, equal_nan=part == "rule")
        for key in ("test_loss", "val_loss", "initial_loss", "moved"):
            assert ours[key] == pytest.approx(theirs[key], rel=100 * tolerance)
        assert ours["wiring"] == theirs["wiring"]


@pytest.mark.parametrize(
    ("ranks", "command"),
    [
        (3, ["mode=local", *PADDED]),
        *in_zoo(
            (2, ["-m", "mode=DRTP,local,AugLocal,predsim", *PADDED]),
            (3, ["mode=DRTP", *PADDED]),
            (2, [*own_rule("Centred"), *PADDED]),
            (3, [*own_rule("Centred"), *PADDED]),
            (3, [*own_rule("Noisy"), *FUNCTIONAL]),
            (3, ["-m", "mode=DRTP,local,AugLocal,F3,CwComp", *FUNCTIONAL]),
            (2, ["mode=local", *FUNCTIONAL, "+model.quirk=input"]),
            (2, ["mode=DRTP", *FAILING, *JITTERED, "batch_size=16"]),
            (3, ["-m", "mode=DRTP,local", "mode.inner=FA,WM,KP", *DEEP, "optimizer=adamw"]),
            (2, ["-m", "mode=DRTP,AugLocal", "model=resnet20", "subset=200", "optimizer=muon"]),
            (3, ["-m", "mode=local,AugLocal", "mode.shared_readout=false", *TEXT]),
            (2, ["-m", "mode=DRTP,local", "model=vit", "model.dropout=0.1", "subset=200"]),
        ),
    ],
)
def test_the_ranks_end_with_the_weights_of_one_process(fa_run, pipeline, ranks, command):
    command = [*OWN, *command, "mode.parts=3", "epochs=2"]
    piped = pipeline(ranks, *command)
    alone = fa_run(*command)
    assert_same_runs(piped, alone)
    for ours, theirs in pairs_of(piped, alone):
        assert ours["cost"]["flops"] == theirs["cost"]["flops"]
        assert ours["pipeline"]["bytes_down"] == 0 < ours["pipeline"]["bytes_up"]
        for layer, angles in theirs["angles"].items():
            assert ours["angles"][layer] == pytest.approx(angles, abs=0.05)
        losses = ([it.get("train/loss") for it in read_metrics(run)] for run in (ours, theirs))
        assert [*filter(None, next(losses))] == pytest.approx([*filter(None, next(losses))], 1e-4)


@pytest.mark.zoo
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("mode", ["FF", "SoftHebb"])
def test_rules_that_own_their_pass_are_served_if_they_wait_for_nothing(
    fa_run, pipeline, mode, ranks
):
    command = [f"mode={mode}", *DEEP, "epochs=2"]
    assert_same_runs(pipeline(ranks, *command), fa_run(*command))


@pytest.mark.zoo
@pytest.mark.parametrize(
    ("ranks", "command"),
    [
        (2, [*DEEP, "batch_size=50"]),
        (2, [*OWN, *JITTERED, *DEEP, "batch_size=16"]),
        (3, ["model=cnn", "model.norm=none", "model.hidden=[16]", "micro_batches=5"]),
        (3, [*TEXT, "model.dropout=0"]),
        (3, [*DEEP, "subset=130", "batch_size=32"]),  # the last batch has two samples
        (2, [*OWN, *DEEP, "loss={_target_:in_stages.Weighted}", "batch_size=8"]),
    ],
)
def test_backprop_on_1f1b_has_the_gradient_of_the_whole_batch(fa_run, pipeline, ranks, command):
    command = ["mode=BP", "optimizer=sgd", *command]
    piped = pipeline(ranks, *command)
    assert_same_runs(piped, fa_run(*command))
    assert piped.result["pipeline"]["bytes_down"] == piped.result["pipeline"]["bytes_up"] > 0
    assert "1F1B" in piped.out


@pytest.mark.zoo
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (
            ["mode=BP", "loss={_target_:in_stages.spread_of_losses}"],
            "no weighted sum over the samples",
        ),
        ([*own_rule("Late"), "+mode.start=5"], "has made NaN of finite activations"),
    ],
)
def test_what_shows_only_in_training_fails_with_its_cause(pipeline, command, cause):
    outcome = pipeline(2, *OWN, *DEEP, *command)
    assert outcome.status != 0
    assert cause in outcome.results[0]["error"]


@pytest.mark.zoo
def test_the_adapter_of_a_prompted_model_is_that_of_one_process(fa_run, pipeline):
    save_text_model("CausalLM", "llama", **LAYERS | {"num_hidden_layers": 2})
    save_tokenizer()
    write_table(labels=("a", "b"))
    command = [*HF, *TABLE, "mode=BP", "model.lora=2", "optimizer=sgd", "lr=0.01", "batch_size=6"]
    command += ["dataset.prompt='{text}:{label}'", "dataset.label_words={a:x,b:y}"]
    runs = pipeline(2, *command), fa_run(*command)
    assert_same_runs(*runs)
    adapters = (run.result["folder"] / "adapter" / "adapter_model.safetensors" for run in runs)
    assert_same(*map(load_file, adapters), 1e-5)


@pytest.mark.zoo
def test_backprops_masks_and_statistics_do_not_depend_on_the_ranks(fa_run, pipeline):
    command = [*OWN, "mode=BP", *PADDED, "batch_size=16", "mode.parts=3", "epochs=2"]
    assert_same_runs(pipeline(3, *command), fa_run(*command, "parallel=pipeline"))


@pytest.mark.zoo
def test_a_shared_readout_is_all_that_comes_down(fa_run, pipeline):
    command = ["mode=AugLocal", *TEXT, "mode.parts=3", "optimizer=sgd"]
    # With an output layer that stands still, the copy's age makes no difference.
    still = [*command, "+lr_scale.output=0"]
    assert_same_runs(pipeline(3, *still, into="still"), fa_run(*still))

    piped = pipeline(3, *command)
    alone = fa_run(*command)
    steps = read_metrics(piped.result)[-1]["step"]
    matrix = alone.weights["fc.weight"]
    assert steps > 62
    assert piped.result["pipeline"]["bytes_down"] == 2 * matrix.nbytes * -(-steps // 50)
    assert piped.result["test_loss"] == pytest.approx(alone.result["test_loss"], rel=0.02)
    assert not piped.weights["embed.content.weight"].equal(alone.weights["embed.content.weight"])


@pytest.mark.zoo
def test_it_is_an_ordinary_run_under_torchrun(fa_run, tmp_path):
    command = ["mode=local", "model.hidden=[64,64,64]", "batch_size=100", *QUICK[1:], "epochs=2"]
    printed = on_two_ranks(*command, "parallel=pipeline", "wandb.mode=offline", "output_dir=out")
    result = Outcome(0, printed, "", tmp_path / "out").result
    alone = fa_run(*command, "mode.parts=2")
    assert_same(fa_runner.load_model(result["folder"]).state_dict(), alone.weights, 1e-6)
    assert printed.count("test %") == 1
    assert "memory is that of the rank that holds most" in " ".join(printed.split())
    assert len(list(tmp_path.glob("out/wandb/offline-run-*"))) == 1
    assert not list(result["folder"].glob("stage-*"))

    pipeline = result["pipeline"]
    activations = 2 * result["data"]["sizes"]["train"] * 64 * 4
    assert activations < pipeline["bytes_up"] < 1.1 * activations
    assert [0 < share < 1 for share in pipeline["idle_share"]] == [True, True]
    assert result["cost"]["step_bytes"] == max(result["cost"]["step_bytes_by_rank"])
    assert result["peak_memory_mb"] >= max(pipeline["peak_memory_mb"])


@pytest.mark.parametrize(
    ("command", "resumed_on"),
    [
        (["mode=local"], 2),
        (["mode=F3"], 1),
        (["mode=DRTP", *JITTERED, "batch_size=8"], 3),
        (["mode=BP", "batch_size=32"], 2),
        (["mode=FF"], 2),
    ],
)
@pytest.mark.zoo
def test_a_killed_rank_is_survived_bit_for_bit(fa_run, pipeline, command, resumed_on):
    command = [*OWN, *FAILING, *command, "mode.parts=3", "epochs=2", "checkpoint_seconds=0"]
    step = "330" if "mode=BP" in command else "68" if "mode=FF" in command else "34"
    killed = pipeline(3, *command, FAIL_AT=step, FAIL_BY=str(int(signal.SIGKILL)))
    assert [killed.status, *(other.status for other in killed.others)] == [1, 1, -signal.SIGKILL]
    assert "Rank 2 no longer answers" in killed.err
    assert "Rank 2 no longer answers" in killed.others[0].err
    (result,) = killed.results
    assert (result["status"], result["error"][:6]) == ("interrupted", "Rank 2")
    saved = load_verified(result["folder"] / "checkpoint.pt")
    assert len(list(result["folder"].glob("stage-*"))) >= len(saved["stage_files"]) == 3
    fa_runner.load_model(result["folder"])

    alone = fa_run(*command, "parallel=pipeline")
    if resumed_on == 1:
        resumed = fa_run(*command, "parallel=pipeline", into=killed.folder)
    else:
        resumed = pipeline(resumed_on, *command)
    assert "resuming after epoch 1" in resumed.out
    assert_same_runs(resumed, alone, tolerance=0)


@pytest.mark.zoo
def test_a_run_goes_on_within_an_epoch_with_its_copy_of_the_readout(pipeline, monkeypatch):
    command = ["mode=AugLocal", *TEXT, "checkpoint_seconds=0"]
    whole = pipeline(2, *command, into="whole")
    monkeypatch.setattr("fa_runner.jobs.job._SAVING_SHARE", 1e9)
    first, second = on_ranks(2, *QUICK, *command, "parallel=pipeline", "output_dir=piped")
    folder = whole.folder.with_name("piped")
    deadline = time.monotonic() + 100
    while time.monotonic() < deadline and not list(folder.glob("runs/*/stage-1-*-step-[2-9]?.pt")):
        time.sleep(0.005)
    second.kill(signal.SIGKILL)
    assert (first.wait().status, second.wait().status) == (1, -signal.SIGKILL)
    resumed = pipeline(2, *command)
    assert re.search(r"resuming after epoch 0 and \d+ steps", resumed.out)
    assert_same_runs(resumed, whole, tolerance=0)
    assert resumed.result["pipeline"]["bytes_up"] == whole.result["pipeline"]["bytes_up"]


@pytest.mark.zoo
@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("error", "Rank 1 has failed: KeyError: 'no such thing'"),
        (signal.SIGSTOP, "no longer answers"),
    ],
)
def test_the_other_ranks_stop_with_the_cause(pipeline, monkeypatch, how, cause):
    monkeypatch.setattr("fa_runner.jobs.rank_watch.SILENT_TICKS", 20)
    words = [*OWN, *QUICK, *FAILING, "mode=DRTP", "parallel=pipeline", "output_dir=out"]
    first, second = on_ranks(2, *words, FAIL_AT="9", FAIL_BY=how if how == "error" else f"{how:d}")
    stopped = first.wait()
    second.kill(signal.SIGKILL)
    assert (stopped.status, cause in stopped.err) == (1, True), stopped.err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["mode=DFA"], "DFA waits for the output"),
        (["mode=FA"], "FA waits for a backward sweep"),
        (["mode=DRTP", "clip_norm=1"], "cannot have clip_norm"),
        (["mode=DRTP", "mode.parts=null"], "needs several ranks"),
        (["mode=BP", "+mode.layers.fc1=DFA"], "BP with DFA waits for the output"),
        (["mode=DRTP", "optimizer=sgd", "optimizer._target_=in_stages.Clipping"], "other weights"),
    ],
)
def test_what_cannot_run_in_a_pipeline_is_refused(fa_run, command, cause):
    assert cause in fa_run.error(*OWN, "parallel=pipeline", "mode.parts=2", *command)


@pytest.mark.zoo
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["mode=local", "+model.quirk=tied"], "second.weight, third.weight is tied across ranks"),
        (["mode=BP", "+model.quirk=tied"], "is tied across ranks"),
        (["mode=local", "+model.quirk=early"], "goes round that cut"),
        (own_rule("Late"), "is not that of one process"),
    ],
)
def test_what_would_have_to_pass_between_ranks_is_refused(pipeline, command, cause):
    refused = pipeline(4, *OWN, *FUNCTIONAL, *command)
    assert [refused.status, *(other.status for other in refused.others)] == [2] * 4
    assert cause in refused.err


def test_a_stage_holds_only_its_own_weights():
    from fa_runner.hooks.division import Division

    layers = [it for _ in range(4) for it in (torch.nn.Linear(32, 32), torch.nn.Tanh())]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(32, 4))
    x = torch.randn(5, 32)
    rule = fa_runner.attach(model, "local", example=x, parts=3)
    stage = rule.new_stage(Division(model, [tap.port for tap in rule.plan.taps], x), range(1, 2))
    stage.enter()
    named = [*model.named_parameters(), *enumerate(rule.parameters())]
    held = [name for name, it in named if it.untyped_storage().nbytes() > 4]
    assert held == ["2.weight", "2.bias", "4.weight", "4.bias", 2, 3]


def test_a_run_without_a_pipeline_keeps_its_name(fa_run):
    result = fa_run("mode=DRTP").result
    stored = json.loads(json.dumps(result, default=str))
    del stored["config"]["parallel"], stored["config"]["micro_batches"]
    assert fa_runner.store.format.run_name(stored) == result["folder"].name


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("mode", ["BP", "DRTP", "local", "AugLocal"])
def test_two_cards_match_one(fa_run, pipeline, mode):
    command = [*OWN, f"mode={mode}", *PADDED, "mode.parts=2", "device=cuda", "optimizer=sgd"]
    assert_same_runs(pipeline(2, *command), fa_run(*command, "parallel=pipeline"), 1e-3)
