"""LoRA through fa-run, on tiny models, against peft's own loop and its own loader."""

import json
import shutil
import sys
from pathlib import Path

import peft
import pytest
import timm
import torch
import torchvision
import transformers
from commands import QUICK, interrupt_write, on_two_ranks, read_checkpoint, read_results
from nets import in_zoo, randomised
from tiny_published import (
    FOLDER,
    HF,
    LAYERS,
    TABLE,
    batches_of,
    save_model,
    save_text_model,
    save_tokenizer,
    write_photos,
    write_table,
)
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import fa_runner
from fa_runner.cli import probe
from fa_runner.config.settings import checked
from fa_runner.planning.recomputation import find_blocks
from fa_runner.store.format import run_name
from fa_runner.streams import stream
from fa_runner.training.setup.data import load_data

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
LORA = ("model.lora=2", "alignment.every=0", "batch_size=8", "lr=0.03")
TEXT = (*HF, *TABLE, *LORA)
PROMPT = ("dataset.prompt='{text} is{label}'", "dataset.label_words={0:x,1:y}")
PLAIN_STEPS = ("val_fraction=0", "scheduler=constant", "optimizer=plain_sgd", "output_lr=null")
PAST_THE_BEST = ("epochs=30", "patience=1")
ONLY_SCORING = ("mode=untrained", "model.lora=null")


@pytest.fixture
def bert(fa_run):
    save_tokenizer(mask_token="<cls>")
    save_text_model("MaskedLM", "bert", **LAYERS | NO_DROPOUT | {"num_hidden_layers": 2})
    write_table()


def classifier():
    return transformers.AutoModelForSequenceClassification.from_pretrained("m", num_labels=2)


def logits_of(model, inputs):
    if inputs.is_floating_point():
        output = model(inputs)
    else:
        output = model(input_ids=inputs.where(inputs >= 0, 1), attention_mask=(inputs >= 0).long())
    return getattr(output, "logits", output)


def adapter_of(run):
    return run.result["folder"] / "adapter"


def with_adapter(model, run):
    return peft.PeftModel.from_pretrained(model, adapter_of(run)).eval()


def own_logits(run, inputs):
    output = fa_runner.load_model(run.result["folder"])(inputs)
    return getattr(output, "logits", output)


def assert_peft_agrees(model, run):
    inputs = load_splits(run).test.head(1000)[0]
    expected = own_logits(run, inputs)
    loaded = with_adapter(model, run)
    torch.testing.assert_close(logits_of(loaded, inputs), expected, atol=1e-5, rtol=1e-4)
    with loaded.disable_adapter():
        assert not logits_of(loaded, inputs).allclose(expected, atol=1e-4)


def trained_weights(model):
    named = model.base_model.model.named_parameters()
    return {k.replace(".modules_to_save.default", ""): w for k, w in named if w.requires_grad}


def peft_model_and_batches(fa_run, run):
    """With the run's first weights, and with its batches in their order."""
    first = fa_run(*TEXT, *PLAIN_STEPS, "mode=BP", "lr=1e-30").weights
    config = peft.LoraConfig(r=2, lora_alpha=4, modules_to_save=["classifier", "pooler.dense"])
    model = peft.get_peft_model(classifier(), config).train()
    for name, weight in trained_weights(model).items():
        weight.data.copy_(first[name])
    splits = load_splits(run)
    inputs, targets = splits.train.head(1000)
    order = torch.randperm(len(inputs), generator=stream(0, "order", 0))
    return model, [(inputs[rows], targets[rows]) for rows in order.split(8)]


def load_splits(run):
    return load_data(checked(run.result["config"])).split(0, torch.device("cpu"))


def test_backprop_equals_a_plain_loop_with_peft_and_saves_only_what_it_trained(fa_run, bert):
    run = fa_run(*TEXT, *PLAIN_STEPS, "mode=BP", "lr=0.3")
    model, batches = peft_model_and_batches(fa_run, run)
    weights = trained_weights(model)
    optimizer = torch.optim.SGD(weights.values(), 0.3)
    for inputs, targets in batches:
        optimizer.zero_grad()
        F.cross_entropy(logits_of(model, inputs), targets).backward()
        optimizer.step()
    assert len(batches) == 3
    torch.testing.assert_close(run.weights, weights, atol=1e-5, rtol=1e-4)
    frozen = torch.load(run.result["folder"] / "frozen.pt")["weights"]
    name = "bert.encoder.layer.0.attention.self.query"
    assert frozen[f"{name}.base_layer.weight"].equal(classifier().get_submodule(name).weight)
    assert "peft" in run.result["versions"]


@pytest.mark.parametrize("trains_a", [False, True])
def test_mezo_follows_its_equation_in_the_trained_weights_alone(fa_run, bert, trains_a):
    scale = ["lr_scale=null"] if trains_a else []
    run = fa_run(*TEXT, *PLAIN_STEPS, "mode=MeZO", "mode.epsilon=0.01", "lr=0.003", *scale)
    model, batches = peft_model_and_batches(fa_run, run)
    weights = {k: w for k, w in trained_weights(model).items() if trains_a or "lora_A" not in k}
    first = parameters_to_vector(weights.values()).detach()
    theta = first
    for step, (inputs, targets) in enumerate(batches, 1):
        generator = stream(0, "draw", "generator", step, 0)
        z = parameters_to_vector(
            torch.randn(w.shape, generator=generator) for w in weights.values()
        )
        losses = []
        for epsilon in (0.01, -0.01):
            vector_to_parameters(theta + epsilon * z, weights.values())
            losses.append(F.cross_entropy(logits_of(model, inputs), targets).item())
        theta = theta - 0.003 * z * (losses[0] - losses[1]) / 0.02
    assert run.weights.keys() == weights.keys()
    ours = parameters_to_vector(run.weights[name] for name in weights)
    assert (ours - theta).norm() < 1e-3 * (theta - first).norm()
    vector_to_parameters(theta, weights.values())
    saved = peft.PeftModel.from_pretrained(classifier(), adapter_of(run), is_trainable=True)
    torch.testing.assert_close(trained_weights(saved), trained_weights(model), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["bert", *in_zoo("distilbert", "roberta", "gpt2")])
def test_peft_loads_a_classifiers_adapter_of_the_best_epoch(fa_run, family):
    save_tokenizer()
    sizes = {"distilbert": {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 16}}
    sizes["gpt2"] = {"n_embd": 16, "n_layer": 1, "n_head": 2}
    save_text_model(
        "CausalLM" if family == "gpt2" else "MaskedLM", family, **sizes.get(family, LAYERS)
    )
    texts = write_table()
    run = fa_run(*TEXT, "mode=DFA", *PAST_THE_BEST)
    assert run.result["best_epoch"] < run.result["epochs"]
    assert_peft_agrees(classifier(), run)
    predictor = fa_runner.load_model(run.result["folder"], raw=True)
    expected = logits_of(with_adapter(classifier(), run), predictor.encode(texts))
    assert predictor.predict(texts).tolist() == [str(int(row)) for row in expected.argmax(1)]


@pytest.mark.parametrize(
    ("kind", "output_lr"),
    [("MaskedLM", "0.1"), ("CausalLM", "null"), *in_zoo(("MaskedLM", "null"), ("CausalLM", "0.1"))],
)
def test_peft_loads_a_prompts_adapter_into_the_librarys_own_model(fa_run, kind, output_lr):
    tokenizer = save_tokenizer(mask_token="<cls>")
    is_masked = kind == "MaskedLM"
    sizes = LAYERS if is_masked else {"n_embd": 16, "n_layer": 1, "n_head": 2}
    model = save_text_model(kind, "roberta" if is_masked else "gpt2", **sizes)
    write_table()
    run = fa_run(*TEXT, *PROMPT, "mode=BP", "model.lora=3", f"output_lr={output_lr}")
    assert any("lm_head" in key for key in run.weights) == (output_lr != "null")
    predictor = fa_runner.load_model(run.result["folder"], raw=True)
    tokens = predictor.encode("tea")
    place = tokens[0].tolist().index(tokenizer.mask_token_id) if is_masked else -1
    words = tokenizer.convert_tokens_to_ids(["x", "y"])
    before = model(tokens).logits[:, place, words]
    expected = with_adapter(model, run)(tokens).logits[:, place, words]
    torch.testing.assert_close(predictor("tea"), expected, atol=1e-5, rtol=1e-4)
    assert not before.allclose(expected, atol=1e-3)
    again = fa_run(*TEXT, *PROMPT, f"model.arch={adapter_of(run)}", *ONLY_SCORING)
    assert again.result["test_loss"] == pytest.approx(run.result["test_loss"], rel=1e-4)


@pytest.mark.parametrize("mode", in_zoo("BP", "DFA", "MeZO"))
def test_peft_loads_the_adapter_of_a_running_text(fa_run, mode):
    save_tokenizer()
    model = save_text_model("CausalLM", "gpt2", n_embd=16, n_layer=2, n_head=2)
    Path("t.txt").write_text(" ".join(str(number**2) for number in range(60)))
    command = (*HF, *LORA, "dataset=text", "dataset.path=t.txt", "dataset.context=8")
    run = fa_run(*command, f"mode={mode}", "lr=0.003")
    assert all("lora_" in key for key in run.weights)
    assert_peft_agrees(model, run)
    again = fa_run(*command, f"model.arch={adapter_of(run)}", *ONLY_SCORING)
    assert again.result["test_loss"] == pytest.approx(run.result["test_loss"], rel=1e-4)
    tokenizer = save_tokenizer(folder="other")
    tokenizer.add_tokens(["10"])
    tokenizer.save_pretrained("other")
    other = (f"model.arch={adapter_of(run)}", "dataset.tokenizer=other")
    assert "trained with other tokens" in fa_run.error(*command, *other, *ONLY_SCORING)


def image_model(library, monkeypatch):
    """The arguments of fa-run, and the library's own model for two classes."""
    if library == "hf":
        save_model(
            "ImageClassification", "vit", image_size=16, patch_size=8, num_labels=5, **LAYERS
        )
        auto = transformers.AutoModelForImageClassification
        model = auto.from_pretrained("m", num_labels=2, ignore_mismatched_sizes=True)
        return (*HF, "dataset.image_size=16"), model
    if library == "timm":
        model = timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 24, 24)})
        timm.models._hub.save_for_hf(randomised(model).float(), Path("m"), safe_serialization=True)
        model.reset_classifier(2)
        return ("model=timm", "model.arch=m"), model
    monkeypatch.setenv("TORCH_HOME", str(Path.cwd()))
    name = Path(torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url).name
    Path("hub/checkpoints").mkdir(parents=True)
    model = torchvision.models.squeezenet1_1()
    torch.save(model.state_dict(), Path("hub/checkpoints", name))
    model.classifier[1] = torch.nn.Conv2d(512, 2, 1)
    chosen = ("model=torchvision", "model.arch=squeezenet1_1", "model.pretrained=true")
    return (*chosen, "dataset.image_size=32"), model


@pytest.mark.parametrize("library", ["timm", *in_zoo("torchvision", "hf")])
def test_an_image_models_adapter_loads_in_peft_and_is_a_start(fa_run, monkeypatch, library):
    write_photos()
    chosen, model = image_model(library, monkeypatch)
    command = (*chosen, *FOLDER, *LORA, "lr=0.001")
    run = fa_run(*command, "mode=BP")
    assert all(weight.any() for key, weight in run.weights.items() if "lora_B" in key)
    assert_peft_agrees(model, run)
    again = fa_run(*command, f"model.arch={adapter_of(run)}", *ONLY_SCORING)
    assert again.result["test_loss"] == pytest.approx(run.result["test_loss"], rel=1e-4)
    inputs = batches_of(run)[0][0]
    torch.testing.assert_close(*(own_logits(it, inputs) for it in (again, run)), atol=1e-4, rtol=0)


def save_with_peft(**options):
    config = peft.LoraConfig(
        r=3, lora_alpha=5, task_type="SEQ_CLS", init_lora_weights=False, **options
    )
    model = peft.get_peft_model(classifier(), config).eval()
    model.save_pretrained("theirs")
    return model


def test_an_adapter_that_peft_saved_is_merged_or_trained_on(fa_run, bert):
    theirs = save_with_peft(use_rslora=True, modules_to_save=["pooler"])
    start = (*TEXT, "model.arch=theirs")
    merged = fa_run(*start, *ONLY_SCORING)
    inputs = batches_of(merged)[0][0]
    expected = logits_of(theirs, inputs)
    torch.testing.assert_close(own_logits(merged, inputs), expected, atol=1e-5, rtol=1e-4)
    paper = (merged.folder / "paper.md").read_text()
    assert "m with the trained adapter 'theirs'" in paper and "Zero-shot" not in paper
    still = fa_run(*start, "mode=BP", "model.lora=3", "lr=1e-30", "output_lr=null")
    torch.testing.assert_close(own_logits(still, inputs), expected, atol=1e-5, rtol=1e-4)
    assert_peft_agrees(classifier(), still)
    assert "has rank 3" in fa_run.error(*start, "mode=BP")
    save_with_peft()
    assert len(fa_run(*start, *ONLY_SCORING, into=merged.folder).results) == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, "not plain LoRA: it has use_dora=True"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"base_model_name_or_path": None}, "does not say which model"),
        ({"base_model_name_or_path": "./gone"}, "is for ./gone"),
        ({"r": 2}, "of the shape (2, 16)"),
    ],
)
def test_an_adapter_that_cannot_be_used_is_refused(fa_run, bert, change, cause):
    save_with_peft()
    path = Path("theirs/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert cause in fa_run.error(*TEXT, "model.arch=theirs", *ONLY_SCORING)


def rows_of(inputs):
    return {tuple(row[row >= 0].tolist()) for row in inputs}


def held_out_by(run):
    return rows_of(load_splits(run).test.head(1000)[0])


def test_nothing_that_our_adapter_was_trained_on_is_held_out(fa_run, bert):
    texts = write_table()
    first = fa_run(*TEXT, "mode=BP")
    trained_on = rows_of(batches_of(first)[0][0])
    shutil.copytree(adapter_of(first), "copy")
    write_table(texts=["another", *texts[1:]])
    larger_test = ("val_fraction=0", "dataset.test_fraction=0.7")
    assert trained_on & held_out_by(fa_run(*TEXT, *ONLY_SCORING, *larger_test))
    start = (*TEXT, "model.arch=copy")
    second = fa_run(*start, "mode=BP", *larger_test)
    assert held_out_by(second) and not trained_on & held_out_by(second)
    assert len(torch.load(adapter_of(second) / "trained_on.pt")) == 2
    assert_peft_agrees(classifier(), second)
    assert probe.main([str(second.folder)]) == 0
    Path("copy/trained_on.pt").unlink()
    assert "may have learned what is held out" in fa_run.error(*start, "mode=BP")
    assert fa_run(*start, *ONLY_SCORING, "dataset.group=none").result["warnings"]
    save_text_model("MaskedLM", "bert", **LAYERS | {"num_hidden_layers": 2})
    assert "not those that it was trained with" in fa_run.error(*start, "mode=BP")


def test_init_from_goes_on_with_an_adapter_merges_it_or_adds_one(fa_run, bert):
    first = fa_run(*TEXT, "mode=BP")
    start = (*TEXT, f"init_from={first.result['folder']}")
    assert fa_run(*start, "epochs=0").result["test_loss"] == first.result["test_loss"]
    assert_peft_agrees(classifier(), fa_run(*start, "mode=DFA"))
    whole = fa_run(*start, "mode=BP", "model.lora=null", "lr=1e-30")
    assert whole.result["test_loss"] == pytest.approx(first.result["test_loss"], rel=1e-4)
    assert "bert.embeddings.word_embeddings.weight" in whole.weights
    later = fa_run(*TEXT, f"init_from={whole.result['folder']}", "mode=BP")
    assert "gets no adapter for peft" in later.out and not adapter_of(later).exists()


@pytest.mark.parametrize("mode", ["DFA", *in_zoo("MeZO", "local", "WM")])
def test_a_stopped_run_goes_on_bit_for_bit(fa_run, bert, monkeypatch, mode):
    command = (*TEXT, f"mode={mode}", "lr=0.001", "epochs=2", "checkpoint_seconds=0")
    whole = fa_run(*command)
    interrupt_write(monkeypatch, 3)
    resumed = fa_run(*command, into=fa_run(*command).folder)
    assert "resuming" in resumed.out
    torch.testing.assert_close(resumed.weights, whole.weights, atol=0, rtol=0)
    adapters = (peft.load_peft_weights(str(adapter_of(run))) for run in (resumed, whole))
    torch.testing.assert_close(*adapters, atol=0, rtol=0)


def test_a_best_epoch_that_is_kept_on_disk_gives_the_adapter(fa_run, bert, monkeypatch):
    monkeypatch.setattr("fa_runner.training.best._MOST_COPIED_BYTES", 0)
    run = fa_run(*TEXT, "mode=DFA", *PAST_THE_BEST)
    assert run.result["best_epoch"] < run.result["epochs"]
    assert "model" not in read_checkpoint(run.result)
    assert_peft_agrees(classifier(), run)


@pytest.mark.parametrize(
    ("mode", "option", "tolerance"),
    [
        ("BP", "mode.checkpoint=true", 1e-5),
        ("FA", "precision=bf16", 0.1),
        *in_zoo(*((mode, "precision=bf16", 0.1) for mode in ("BP", "DFA", "local", "uSF"))),
    ],
)
def test_recomputing_and_bf16_give_the_same_steps(fa_run, bert, mode, option, tolerance):
    command = (*TEXT, *PLAIN_STEPS, f"mode={mode}")
    runs = fa_run(*command), fa_run(*command, option)
    plain, other = (
        torch.cat([w.flatten() for k, w in r.weights.items() if "lora_B" in k]) for r in runs
    )
    assert (plain - other).norm() < tolerance * plain.norm()


@pytest.mark.parametrize("targets", [["q_lin", "v_lin"], "all-linear"])
def test_adapters_do_not_change_the_blocks_that_are_recomputed(targets):
    config = transformers.DistilBertConfig(vocab_size=9, dim=8, hidden_dim=8, n_heads=2, n_layers=3)
    model = transformers.DistilBertForSequenceClassification(config)
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=targets), model)
    rule = fa_runner.attach(model, "BP", example=torch.randint(9, (3, 5)), checkpoint=True)
    blocks = [name for name in find_blocks(model, rule.plan).modules if "transformer" in name]
    assert blocks == [f"distilbert.transformer.layer.{number}" for number in range(3)]


@pytest.mark.zoo
@pytest.mark.parametrize("mode", ["BP", "DFA"])
def test_two_ranks_take_the_steps_of_one(fa_run, bert, mode):
    command = (*TEXT, *PLAIN_STEPS, f"mode={mode}")
    on_two_ranks(*QUICK, *command, "output_dir=ranks")
    (result,) = read_results("ranks")
    torch.testing.assert_close(read_checkpoint(result)["model"], fa_run(*command).weights)
    assert (result["folder"] / "adapter" / "adapter_config.json").exists()


@pytest.mark.parametrize(
    "mode",
    in_zoo(
        *("FA", "sDFA", "DRTP", "noisyDFA", "uSF", "frSF", "brSF", "WM", "DKP", "F3", "NDFA"),
        *("FDFA", "PEPITA", "local", "predsim", "PC", "EP", "DTP", "CwComp", "NP", "MeZO"),
        *("AugLocal", "PCALM", "ePC"),
    ),
)
def test_every_adapter_learns_under_every_rule(fa_run, monkeypatch, mode):
    write_photos()
    chosen, _ = image_model("timm", monkeypatch)
    run = fa_run(*chosen, *FOLDER, "model.lora=2", f"mode={mode}", "epochs=3")
    moved = [bool(weight.any()) for key, weight in run.weights.items() if "lora_B" in key]
    assert moved == [True] * 15


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("mode=KP", "under LoRA the W of"),
        ("mode=BP preconditioner=kfac", "no Kronecker factors for the LoRA adapter"),
        ("mode=BP mode.weight_bits=4", "cannot reach the weight"),
        ("mode=BP model.lora=0", "model.lora"),
        ("mode=BP model.lora_targets=[quary]", "'quary' names no hidden layer"),
        ("mode=BP model.lora=null model.lora_targets=[query]", "needs a rank"),
    ],
)
def test_what_has_no_meaning_is_refused(fa_run, bert, words, cause):
    assert cause in fa_run.error(*TEXT, *words.split())


@pytest.mark.zoo
def test_softhebb_is_refused(fa_run, monkeypatch):
    write_photos()
    chosen, _ = image_model("timm", monkeypatch)
    assert "under LoRA" in fa_run.error(*chosen, *FOLDER, *LORA, "mode=SoftHebb", "epochs=3")


def test_a_steps_memory_has_adams_moments_for_the_trained_weights_alone(fa_run, bert):
    plain, adam = (fa_run(*TEXT, "mode=BP", f"optimizer={it}") for it in ("plain_sgd", "adam"))
    moments = 2 * sum(weight.nbytes for weight in adam.weights.values())
    more = adam.result["cost"]["step_bytes"] - plain.result["cost"]["step_bytes"]
    assert more == pytest.approx(moments, rel=0.02)


def test_the_sst2_preset_needs_only_its_folder(fa_run, bert):
    Path("files").mkdir()
    for name, word in (("train", "a"), ("dev", "b"), ("test", "c")):
        lines = [f"{word} {'tea ' * row}{row}\t{row % 2}\n" for row in range(12)]
        Path("files", f"{name}.tsv").write_text("".join(lines))
    tiny = ("model.arch=m", *PROMPT, "mode=untrained,MeZO")
    outcome = fa_run("-m", "experiment=sst2", "data_dir=files", *tiny)
    assert [result["status"] for result in outcome.results] == ["finished"] * 2
    assert "zero-shot" in outcome.out and "12 training, 12 validation and 12 test" in outcome.out


def test_a_missing_peft_is_named(fa_run, bert, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "Install the extra `peft`" in fa_run.error(*TEXT, "mode=BP")


def test_chosen_layers_get_the_adapters_and_k_fac_can_be_diagonal_in_them(fa_run, bert):
    kfac = ("preconditioner=kfac", "preconditioner.diagonal=[*lora_*]", "lr=0.001")
    run = fa_run(*TEXT, "mode=BP", "model.lora_targets=[1.intermediate.dense]", *kfac)
    (wire,) = (wire for wire in run.result["wiring"] if "LoRA" in wire["kind"])
    assert (wire["layer"], wire["kfac"]) == ("bert.encoder.layer.1.intermediate.dense", "diagonal")


def test_tables_say_which_rows_have_adapters(fa_run, bert):
    command = ("-m", *HF, *TABLE, "alignment.every=0", "mode=untrained,shallow,BP")
    one = fa_run(*command, "model.lora=2")
    assert "model.lora has no effect with mode=untrained, mode=shallow" in one.out
    assert "LoRA rank: 2 for Backprop." in (one.folder / "paper.md").read_text()
    has_adapter = {it["mode"]: (it["folder"] / "adapter").exists() for it in one.results}
    assert has_adapter == {"BP": True, "shallow": False, "untrained": False}
    both = fa_run(*command, "model.lora=null,2", into=one.folder)
    assert "| Rule | LoRA rank 2 | No LoRA |" in (both.folder / "paper.md").read_text()


def test_the_notes_say_when_the_output_layer_is_frozen(fa_run, bert):
    command = ("-m", *HF, *TABLE, *PROMPT, "alignment.every=0", "model.lora=2")
    both = fa_run(*command, "mode=untrained,BP,DFA")
    caption = (both.folder / "paper.md").read_text()
    assert "Rate of the output layer: frozen for Backprop; 0.001 for DFA." in caption
    assert "expect the score of shallow" in both.out
    assert "expect the untrained score" in fa_run(*command, "mode=DFA", "output_lr=null").out


@pytest.mark.parametrize(("factor", "moves"), [("*.lora_B:2", False), ("*.lora_A:2", True)])
def test_mezo_trains_a_only_if_lr_scale_names_it(fa_run, bert, factor, moves):
    command = (*TEXT, *PROMPT, "mode=MeZO")
    drawn = fa_run(*command).weights
    weights = fa_run(*command, f"lr_scale={{{factor}}}").weights
    key = "bert.encoder.layer.0.attention.self.query.lora_A.default.weight"
    assert key not in drawn
    assert (key in weights) == moves


def test_a_run_without_adapters_has_the_name_that_it_had_before_there_were_any(fa_run, bert):
    result = fa_run(*HF, *TABLE, "mode=untrained").result
    del result["config"]["model"]["lora"], result["config"]["model"]["lora_targets"]
    assert run_name(result) == result["folder"].name
