"""What a published model needs besides its weights: start tokens, classes, rates and pixels."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import tokenizers
import torch
import transformers
from commands import read_checkpoint
from nets import in_zoo
from PIL import Image
from tiny_published import (
    FOLDER,
    HF,
    LAYERS,
    SMALL,
    TABLE,
    UNTRAINED,
    VOCABULARY,
    batches_of,
    loaded,
    save_model,
    save_text_model,
    save_tokenizer,
    write_photos,
    write_table,
)
from torch.nn import functional as F

from fa_runner.config.settings import checked
from fa_runner.data.images.processor import Processor
from fa_runner.errors import SetupError
from fa_runner.models.published import look_up
from fa_runner.models.published.heads import output_layers, rows_by_name
from fa_runner.training.setup.assembly import assemble
from fa_runner.training.setup.data import load_data

PLAY = ("dataset=text", "dataset.path=play.txt", "dataset.context=8")
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}


def write_play():
    text = "".join(np.random.default_rng(0).choice(list("abc de"), 300))
    Path("play.txt").write_text(text)
    return text


def save_vit(**options):
    model = save_model(
        "ImageClassification", "vit", image_size=16, patch_size=8, **LAYERS, **options
    )
    transformers.BitImageProcessor(size={"shortest_edge": 20}, crop_size=16).save_pretrained("m")
    return model


def test_each_window_of_a_running_text_has_the_start_token(fa_run):
    tokenizer = save_tokenizer("<s> $A")
    model = save_text_model("CausalLM", "llama", **LAYERS, max_position_embeddings=8)
    held_out = write_play()[-30:]
    run = fa_run(*HF, *PLAY, *UNTRAINED)
    surprise = 0.0
    for at in range(0, 29, 7):
        window = tokenizer(held_out[at : at + 8], return_tensors="pt").input_ids[0]
        logits = model(window[None, :-1]).logits[0]
        surprise += F.cross_entropy(logits[1:], window[2:], reduction="sum").item()
    assert run.result["test_perplexity"] == pytest.approx(np.exp(surprise / 29), rel=1e-4)
    assert all((inputs[:, 0] == 0).all() for inputs, _ in batches_of(run))
    assert loaded(run).encode("ab c")[0].tolist() == tokenizer("ab c").input_ids
    again = fa_run(*HF, *PLAY, "mode=shallow", "epochs=0", f"init_from={run.folder}")
    assert again.result["test_loss"] == pytest.approx(run.result["test_loss"])
    assert run.result["weights"] != look_up(run.result["config"]["model"]).digest()


def test_a_token_that_was_added_leaves_the_perplexity_as_it_was(fa_run):
    tokenizer = save_tokenizer("$A")
    tokenizer.add_tokens(["<turn>"])
    tokenizer.save_pretrained("longer")
    model = save_text_model("CausalLM", "gpt2", **SMALL, initializer_range=0.02)
    with torch.no_grad():  # as in GPT-2, all logits lie far below zero
        model.transformer.wte.weight[:, 0] = 1
        model.transformer.ln_f.weight[0] = 0
        model.transformer.ln_f.bias[0] = -30
    model.save_pretrained("m")
    write_play()
    before = fa_run(*HF, *PLAY, *UNTRAINED).result["test_perplexity"]
    after = fa_run(*HF, *PLAY, *UNTRAINED, "dataset.tokenizer=longer").result["test_perplexity"]
    assert after == pytest.approx(before * (VOCABULARY + 1) / VOCABULARY, rel=1e-3)


def test_an_end_token_within_a_text_is_plain_text_or_is_refused_by_its_line(fa_run):
    tokenizer = save_tokenizer("$A </s>")
    save_text_model("SequenceClassification", "t5", **T5, decoder_start_token_id=1)
    write_table(texts=["a", "b</s>c"])
    ours = loaded(fa_run(*HF, *TABLE, *UNTRAINED))
    spelled = tokenizer("b</s>c", split_special_tokens=True).input_ids
    assert ours.encode("b</s>c")[0].tolist() == spelled
    assert len(spelled) == 7

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "?": 1, "</s>": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", None, [("</s>", 2)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("words")
    write_table(texts=["a", "a </s> a"])
    assert "(line 3)" in fa_run.error(*HF, *TABLE, "dataset.tokenizer=words")


@pytest.mark.zoo
def test_an_end_token_in_every_text_joins_two_sentences(fa_run):
    tokenizer = save_tokenizer("$A </s>")
    save_text_model("SequenceClassification", "t5", **T5, decoder_start_token_id=1)
    write_table(texts=[f"a</s>{number}" for number in range(24)])
    ours = loaded(fa_run(*HF, *TABLE, *UNTRAINED))
    assert ours.encode("b</s>c")[0].tolist() == tokenizer("b</s>c").input_ids


@pytest.mark.zoo
def test_a_decoder_without_padding_answers_at_a_last_token_of_number_0(fa_run):
    save_tokenizer("$A")
    ends = {"pad_token_id": None, "eos_token_id": [2, 3]}
    model = save_text_model("SequenceClassification", "llama", **LAYERS, **ends)
    write_table()
    run = fa_run(*HF, *TABLE, *UNTRAINED)
    ours = loaded(run)
    torch.testing.assert_close(ours("ab<s>"), model(ours.encode("ab<s>")).logits)
    assert run.result["weights"] != look_up(run.result["config"]["model"]).digest()


@pytest.mark.zoo
def test_reserved_positions_do_not_count(fa_run):
    save_text_model("SequenceClassification", "roberta", **LAYERS, max_position_embeddings=14)
    tokens = np.random.default_rng(0).integers(4, 99, (20, 13))
    np.savez("a.npz", input_ids=tokens, labels=tokens[:, 0] % 2)
    archive = ("dataset=npz", "dataset.path=a.npz", "dataset.layout=tokens")
    assert "at most 12 tokens" in fa_run.error(*HF, *archive)


def test_classes_are_matched_by_their_names():
    assert rows_by_name(["POSITIVE", "neutral", "Negative"], ["negative", "positive"]) == [2, 0]
    assert rows_by_name(["LABEL_0", "LABEL_1"], ["0", "1"]) == [0, 1]
    assert rows_by_name(["positive", "negative"], ["0", "1"]) is None
    assert rows_by_name(["crane", "crane", "hen"], ["crane", "hen"]) is None
    assert rows_by_name(["0", "1", "2"], ["0", "1"]) is None
    assert rows_by_name(["LABEL_0"], None) is None
    synsets = timm.data.ImageNetInfo().label_names()
    assert rows_by_name(["name"] * 1000, synsets) == list(range(1000))


@pytest.mark.zoo
@pytest.mark.parametrize(
    "name", ["crossvit_tiny_240", "deit_tiny_distilled_patch16_224", "levit_128s", "vgg11"]
)
def test_the_output_layers_are_those_whose_size_follows_the_classes(name):
    with torch.device("meta"):
        model, wider = (timm.create_model(name, num_classes=count) for count in (3, 5))
    shapes = {key: weight.shape for key, weight in wider.named_parameters()}
    resized = (key for key, weight in model.named_parameters() if weight.shape != shapes[key])
    assert set(output_layers(model)) == {key.rpartition(".")[0] for key in resized}


def output_factors(outcome):
    """On the rate, by the name of each weight that has one."""
    settings = checked(outcome.result["config"])
    parts = assemble(settings, load_data(settings), torch.device("cpu"))
    names = {weight: name for name, weight in parts.model.named_parameters()}
    return {
        names[weight]: group["lr_scale"]
        for group in parts.optimizer.param_groups
        for weight in group["params"]
        if group.get("lr_scale", 1) != 1
    }


@pytest.mark.parametrize(
    ("labels", "rows"),
    [
        (("bad", "good", "so-so"), [2, 0, 1]),
        (("a", "b", "c"), None),
        *in_zoo((("bad", "good"), [2, 0])),
    ],
)
@pytest.mark.parametrize("source", ["files", *in_zoo("init_from")])
def test_an_output_layer_keeps_its_classes_or_is_new_and_has_its_own_rate(
    fa_run, labels, rows, source
):
    save_tokenizer()
    names = dict(enumerate(["Good", "so-so", "BAD"]))
    trained = save_text_model("SequenceClassification", "bert", **LAYERS, id2label=names).classifier
    command = (*HF, *TABLE, "mode=BP", "lr=1e-30", "alignment.every=0")
    if source == "init_from":
        write_table(list(names.values()))
        command += (f"init_from={fa_run(*command).folder}", "dataset.group=none")
    write_table(labels)
    run = fa_run(*command, "dataset.context=100")
    ours = loaded(run).model
    assert list(ours.config.id2label.values()) == list(labels)
    assert ("output_lr" in run.result["no_effect"]) == bool(rows)
    if rows:
        assert ours.classifier.weight.equal(trained.weight[rows])
        assert output_factors(run) == {}
    else:
        assert torch.cdist(ours.classifier.weight, trained.weight).min() > 0.1
        assert output_factors(run) == {"classifier.weight": 1e6, "classifier.bias": 1e6}


def test_a_new_output_layer_steps_at_its_own_rate_whatever_lr_is(fa_run):
    """Adam's first step moves each weight by its rate."""
    save_vit(num_labels=5)
    write_photos()
    command = (*HF, *FOLDER, "mode=DFA", "alignment.every=0", "scheduler=constant")
    start = fa_run(*command, "lr=1e-30").weights
    for result in fa_run("-m", *command, "lr=1e-5,1e-3").results:
        weights = read_checkpoint(result)["model"]
        moved = {key: (weights[key] - start[key]).abs().max().item() for key in start}
        assert moved["classifier.bias"] == pytest.approx(5e-3, rel=1e-2)
        assert moved["vit.layernorm.bias"] == pytest.approx(result["lr"], rel=1e-2)


@pytest.mark.parametrize("mode", ["DFA", *in_zoo("local")])
def test_a_rule_that_spoils_pretrained_layers_does_as_shallow_by_default(fa_run, mode):
    """Even where the output layer is a trained one, which under BP follows lr."""
    save_tokenizer()
    names = {0: "no", 1: "yes"}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = save_text_model("SequenceClassification", "bert", **LAYERS | still, id2label=names)
    write_table(list(names.values()))
    outcome = fa_run("-m", *HF, *TABLE, f"mode=shallow,{mode}", "alignment.every=0")
    weights = {it["mode"]: read_checkpoint(it)["model"] for it in outcome.results}
    shallow = weights["shallow"]["classifier.weight"]
    step = (shallow - model.classifier.weight).norm()
    assert (weights[mode]["classifier.weight"] - shallow).norm() < 0.05 * step
    assert f"{mode}: The default rate hardly moves pretrained layers" in outcome.out


def test_each_run_of_a_stack_has_the_output_rate(fa_run):
    command = ("-m", "model.hidden=[8]", "subset=100", "lr=1e-2,1e-3", "output_lr=1e-2")
    alone, stacked = (fa_run(*command, f"stack={size}").results for size in (1, 2))
    assert [result["stacked"] for result in stacked] == [2, 2]
    expected = {result["lr"]: result["test_loss"] for result in alone}
    assert {r["lr"]: r["test_loss"] for r in stacked} == pytest.approx(expected, rel=1e-4)


@pytest.mark.zoo
def test_a_language_models_output_is_not_new(fa_run):
    save_text_model("CausalLM", "gpt2", **SMALL)
    tokens = np.random.default_rng(0).integers(4, VOCABULARY, (20, 7))
    np.savez("a.npz", x=tokens[:, :-1], y=tokens[:, 1:])
    run = fa_run(*HF, "dataset=npz", "dataset.path=a.npz", "mode=BP")
    assert output_factors(run) == {}
    assert "output_lr" in run.result["no_effect"]


@pytest.mark.parametrize(
    ("words", "said", "differs"),
    [
        ("mode=BP,shallow", "0.005", False),
        *in_zoo(
            ("mode=BP,DFA lr=1e-10", "0.0001", False),
            ("mode=BP,shallow lr=1e-4", "0.005 for Backprop; 0.0001 for Shallow", True),
        ),
    ],
)
def test_the_caption_gives_the_rate_of_a_new_output_layer(fa_run, words, said, differs):
    save_vit(num_labels=5)
    write_photos()
    run = fa_run("-m", *HF, *FOLDER, "alignment.every=0", *words.split())
    assert f"Rate of the output layer: {said}." in (run.folder / "paper.tex").read_text()
    assert ("differs from BP in output_lr" in run.out) == differs


@pytest.mark.zoo
def test_init_from_replaces_the_output_layer_for_another_amount(fa_run):
    save_tokenizer()
    save_text_model("SequenceClassification", "bert", **LAYERS)
    write_table(np.linspace(0.5, 9, 24))
    command = (*HF, *TABLE, "mode=BP", "lr=1e-30", "alignment.every=0", "dataset.group=none")
    first = fa_run(*command)
    same = fa_run(*command, f"init_from={first.folder}")
    assert same.weights["classifier.weight"].equal(first.weights["classifier.weight"])
    assert output_factors(same) == {}
    Path("t.csv").write_text(Path("t.csv").read_text().replace("label", "price"))
    other = fa_run(*command, f"init_from={first.folder}", "dataset.target=price")
    assert not other.weights["classifier.weight"].equal(first.weights["classifier.weight"])
    assert set(output_factors(other)) == {"classifier.weight", "classifier.bias"}


@pytest.mark.zoo
def test_a_text_without_a_token_is_refused_by_its_place(fa_run):
    save_tokenizer("$A")
    save_text_model("SequenceClassification", "gpt2", **SMALL)
    write_table()
    ours = loaded(fa_run(*HF, *TABLE, *UNTRAINED))
    with pytest.raises(SetupError, match=r"no token \(text 2, text 3\)"):
        ours(["a", "", None])


def test_another_image_size_keeps_the_crops_share(fa_run):
    save_vit()
    paths = write_photos()
    processor = transformers.BitImageProcessor(size={"shortest_edge": 40}, crop_size=32)
    expected = processor(Image.open(paths[0]), return_tensors="pt").pixel_values
    larger = fa_run(*HF, *FOLDER, *UNTRAINED, "dataset.image_size=32")
    assert loaded(larger).encode(paths[0]).equal(expected)
    usual = fa_run(*HF, *FOLDER, *UNTRAINED)
    assert usual.result["data"] == larger.result["data"]
    again = fa_run(*HF, *FOLDER, "mode=shallow", "epochs=0", f"init_from={larger.folder}")
    assert loaded(again).encode(paths[0]).equal(expected)
    assert again.result["test_loss"] == larger.result["test_loss"]

    # A single image is no batch of its rows, or of its channels.
    pixels = np.array(Image.open(paths[0]))
    for one in (pixels, pixels.transpose(2, 0, 1)):
        with pytest.raises(SetupError, match="takes a batch"):
            loaded(larger).predict(one)


@pytest.mark.zoo
def test_init_from_knows_images_that_were_prepared_at_another_size(fa_run):
    save_vit()
    paths = write_photos()
    first = fa_run(*HF, *FOLDER, *UNTRAINED)
    paths[0].unlink()
    again = fa_run(*HF, *FOLDER, *UNTRAINED, f"init_from={first.folder}", "dataset.image_size=32")
    assert "init_from was trained" in again.out + again.err


def test_a_crop_must_fit_the_images_before_they_are_enlarged(fa_run):
    save_vit()
    assert "(1, 8, 8)" in fa_run.error(*HF, "dataset=digits", "dataset.crop=8")


@pytest.mark.zoo
def test_streamed_images_and_init_from_get_the_same_pixels(fa_run):
    save_vit()
    paths = write_photos()
    command = (*HF, *FOLDER, "mode=BP", "lr=1e-4")
    first = fa_run(*command)
    streamed = fa_run(*command, "dataset.memory_limit_mb=0", "dataset.workers=0")
    torch.testing.assert_close(streamed.weights, first.weights)

    transformers.ViTImageProcessor(size=16, image_mean=[0.9] * 3).save_pretrained("m")
    arrays = np.stack([Image.open(path).resize((30, 30)) for path in paths])
    np.savez("a.npz", x=arrays / 255, y=np.arange(12) % 2)
    archive = ("dataset=npz", "dataset.path=a.npz", "dataset.task=classification")
    again = fa_run(*HF, *archive, "mode=BP", "epochs=0", f"init_from={first.folder}")
    assert loaded(again).encode(arrays / 255).equal(loaded(first).encode(arrays))


@pytest.mark.parametrize(
    "described",
    [
        {"library": "timm", "settings": {"input_size": [3, 16, 16], "crop_pct": 0.8}},
        {"library": "torchvision", "settings": {"weights": "ResNet18_Weights.IMAGENET1K_V1"}},
        {"library": "transformers", "settings": {"image_processor_type": "ViTImageProcessor"}},
    ],
    ids=lambda described: described["library"],
)
def test_levels_between_bytes_are_kept(described):
    processor = Processor.of(described | {"channels": 3}, None)
    low, between, high = (processor(torch.full((9, 7, 1), it / 255)) for it in (99, 99.5, 100))
    torch.testing.assert_close(between, (low + high) / 2)
    assert (high - low).min() > 1e-3


def test_a_processor_that_keeps_proportions_gets_the_middle_of_an_image():
    settings = {"size": {"shortest_edge": 8}, "do_center_crop": False}
    described = {"library": "transformers", "channels": 3}
    described["settings"] = settings | {"image_processor_type": "BitImageProcessor"}
    processor = Processor.of(described, None)
    pixels = torch.randint(256, (8, 12, 3), dtype=torch.uint8)
    assert processor(pixels).equal(processor(pixels[:, 2:10]))


def test_an_image_processors_own_code_is_never_run(fa_run):
    save_vit()
    write_photos()
    own = {"image_processor_type": "Mine", "auto_map": {"AutoImageProcessor": "code.Mine"}}
    Path("m/preprocessor_config.json").write_text(json.dumps(own))
    Path("m/code.py").write_text("open('ran', 'w')")
    assert "own code is never run" in fa_run.error(*HF, *FOLDER)
    assert not Path("ran").exists()
