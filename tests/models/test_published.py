"""Fine-tuning through fa-run: on tiny models in a folder, and in the zoo on real ones."""

import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import tokenizers
import torch
import torchvision
import transformers
from commands import USER_CONF, interrupt_write, read_checkpoint
from huggingface_hub import constants
from nets import in_zoo
from PIL import Image
from torch.nn import functional as F

import fa_runner
from fa_runner.cli import probe, report
from fa_runner.streams import stream

WORDS = [f"w{number}" for number in range(1200)]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("published"), np.random.default_rng(0)
    torch.manual_seed(0)
    vocabulary = {word: number for number, word in enumerate(SPECIAL + WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    sizes = {"vocab_size": len(vocabulary) + 4, "initializer_range": 0.2}
    gpt = transformers.GPT2Config(
        n_embd=16, n_layer=2, n_head=2, n_positions=32, eos_token_id=3, **NO_DROPOUT, **sizes
    )
    small = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    small |= {"intermediate_size": 24, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    for name, model in {
        "gpt": transformers.GPT2LMHeadModel(gpt),
        "bert": transformers.BertForMaskedLM(transformers.BertConfig(**small, **sizes)),
    }.items():
        model.save_pretrained(root / name)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(root / name)
    vit = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=7, **small)
    transformers.ViTForImageClassification(vit).save_pretrained(root / "vit")
    pixels = {"size": {"height": 16, "width": 16}, "image_mean": [0.5] * 3, "image_std": [0.2] * 3}
    (root / "vit" / "preprocessor_config.json").write_text(json.dumps(pixels))
    own = {"input_size": (3, 24, 24), "mean": (0.1, 0.2, 0.3), "std": (0.5, 0.25, 0.2)}
    resnet = timm.create_model("test_resnet", pretrained_cfg_overlay=own)
    timm.models._hub.save_for_hf(resnet, root / "resnet", safe_serialization=True)

    (root / "plays.txt").write_text(" ".join(random.choice(WORDS, 401)))
    stars = random.integers(1, 4, 60)
    texts = [" ".join([WORDS[s], *random.choice(WORDS, random.integers(1, 9))]) for s in stars]
    table = pd.DataFrame({"id": range(60), "review": texts, "stars": stars})
    table.to_csv(root / "reviews.csv", index=False)
    for number in range(30):
        path = root / "photos" / "abc"[number % 3] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (24, 24, 3), np.uint8)).save(path)
    return root


@pytest.fixture
def plays(files):
    data = ("dataset=text", f"dataset.path={files}/plays.txt", "dataset.context=8")
    return "model=hf", f"model.arch={files}/gpt", *data


@pytest.fixture
def reviews(files):
    columns = ("dataset.text_column=review", "dataset.target=stars")
    data = ("dataset=csv", f"dataset.path={files}/reviews.csv", *columns)
    return "model=hf", f"model.arch={files}/bert", *data


@pytest.fixture
def photos(files):
    return (
        "model=timm",
        f"model.arch={files}/resnet",
        "dataset=folder",
        f"dataset.path={files}/photos",
    )


@pytest.fixture
def hub(monkeypatch):
    """Only the zoo may download."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)


def tokens_of(arch, path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(arch)
    return torch.tensor(tokenizer(Path(path).read_text(), add_special_tokens=False).input_ids)


def perplexity_by_transformers(arch, tokens, context):
    model, total = transformers.AutoModelForCausalLM.from_pretrained(arch), 0.0
    for start in range(0, len(tokens) - 1, context):
        window = tokens[None, start : start + context + 1]
        total += model(window, labels=window).loss.item() * (window.numel() - 1)
    return np.exp(total / (len(tokens) - 1))


UNTRAINED = ("lr=1e-30", "optimizer=sgd", "alignment.every=0")


def test_before_training_the_perplexity_is_that_of_transformers(fa_run, files, plays):
    result = fa_run(*plays, *UNTRAINED, "mode=DFA").result
    tokens = tokens_of(files / "gpt", files / "plays.txt")[-40:]
    expected = perplexity_by_transformers(files / "gpt", tokens, 8)
    assert result["test_perplexity"] == pytest.approx(expected, rel=1e-5)


def test_backprop_equals_a_plain_loop(fa_run, files, plays):
    steps = ("mode=BP", "val_fraction=0", "scheduler=constant", "optimizer=sgd", "lr=0.1")
    ours = fa_run(*plays, *steps).weights
    tokens = tokens_of(files / "gpt", files / "plays.txt")[:361]
    model = transformers.AutoModelForCausalLM.from_pretrained(files / "gpt").train()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for rows in torch.randperm(45, generator=stream(0, "order", 0)).split(8):
        windows = tokens.unfold(0, 9, 8)[rows]
        optimizer.zero_grad()
        model(windows, labels=windows).loss.backward()
        optimizer.step()
    torch.testing.assert_close(ours, dict(model.state_dict()), atol=1e-5, rtol=1e-4)


def test_a_large_vocabulary_moves_the_error_and_the_caption_says_so(fa_run, plays):
    sweep = fa_run("-m", *plays, "mode=BP,DFA,DRTP,MeZO,shallow")
    places = {r["mode"]: r["config"]["mode"]["error_at"] for r in sweep.results}
    assert [mode for mode, place in places.items() if place != "output"] == ["DFA"]
    assert sweep.status == 0
    assert sweep.err.count("\n") == sweep.err.count("The default rate hardly moves") == 2
    assert sweep.out.count(" per token (val ") == 5
    for name in ("paper.md", "comparison.md"):
        text = (sweep.folder / name).read_text().replace("\\", "")
        assert "Under DFA the output layer backpropagates" in text
        assert "per token" in text and "weights of gpt" in text
    typed = fa_run(*plays, "mode=DFA", "mode.error_at=output").result
    costs = {r["mode"]: r["cost"] for r in sweep.results}
    assert typed["cost"]["rule_bytes"] - costs["DFA"]["rule_bytes"] == 4 * 16 * (1208 - 16)
    logits = 8 * 1208 * 4  # what inference has to hold
    assert logits <= costs["MeZO"]["activation_bytes"] <= 1.2 * logits
    assert "the feedback" in fa_run.error(*plays, "mode=local", "limits.memory_mb=1.5")


@pytest.mark.parametrize("mode", ["BP", "DFA", "local", *in_zoo("FA", "DRTP", "PC", "MeZO")])
def test_padding_changes_no_gradient(fa_run, files, mode):
    random, weights, rate = np.random.default_rng(0), [], 0.1 if mode == "local" else 0.003
    tokens, lengths = random.integers(4, 1200, (40, 6)), random.integers(2, 7, 40)
    for before, after in ((0, 0), (2, 3)):
        mask = np.pad(np.arange(6) < lengths[:, None], ((0, 0), (before, after)))
        padded = np.where(mask, np.pad(tokens, ((0, 0), (before, after))), 7 * after)
        np.savez(path := f"{after}.npz", input_ids=padded, attention_mask=mask, labels=lengths % 3)
        model = ("model=hf", f"model.arch={files}/bert", "optimizer=sgd", f"lr={rate}")
        weights.append(
            fa_run(*model, f"mode={mode}", "dataset=npz", f"dataset.path={path}").weights
        )
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-4)
    start = transformers.AutoModel.from_pretrained(files / "bert").encoder.layer[0].output.dense
    assert (weights[0]["bert.encoder.layer.0.output.dense.weight"] - start.weight).norm() > 1e-5


@pytest.mark.parametrize("model", ["bert", *in_zoo("gpt", "gru", "transformer")])
def test_a_text_column_predicts_from_strings_without_the_models_files(
    fa_run, files, reviews, model
):
    own = shutil.copytree(files / (model if model in ("bert", "gpt") else "bert"), "copy")
    chosen = [f"model={model}", f"dataset.tokenizer={own}"]
    chosen = ["model=hf", f"model.arch={own}"] if model in ("bert", "gpt") else chosen
    run = fa_run(*chosen, *reviews[2:], "mode=DFA")
    assert "id (not the text)" in run.out
    shutil.rmtree(own)
    loaded, texts = fa_runner.load_model(run.result["folder"], raw=True), ["w1 w5 w9 w2", "w3"]
    torch.testing.assert_close(loaded(texts), torch.cat([loaded(text) for text in texts]))
    assert loaded.encode("w3").tolist() == [[2, 7, 3]]
    table = pd.read_csv(files / "reviews.csv")
    by_string = loaded.predict(list(table.review))
    assert set(by_string) <= {"1", "2", "3"}
    for raw in (table, str(files / "reviews.csv"), table.to_dict("records")):
        assert loaded.predict(raw).tolist() == by_string.tolist()
    assert probe.main([str(run.folder)]) == 0


def test_copies_of_a_text_stay_together_and_empty_and_long_ones_are_named(fa_run, files, reviews):
    table = pd.read_csv(files / "reviews.csv")
    pd.concat([table, table, table[:1].assign(review="")]).drop(columns="id").to_csv("twice.csv")
    run = fa_run(*reviews, "dataset.path=twice.csv", "dataset.context=6", "mode=shallow")
    for note in ("(60 found)", "no text (lines 122)", "cut off at dataset.context=6"):
        assert note in run.out


@pytest.mark.parametrize("arch", ["resnet", "vit"])
def test_a_model_brings_its_image_size_and_scaling(fa_run, files, photos, arch, recwarn):
    model = ("model=timm" if arch == "resnet" else "model=hf", f"model.arch={files}/{arch}")
    run = fa_run(*model, *photos[2:], "mode=shallow")
    assert not [warning for warning in recwarn if "meta" in str(warning.message)]
    loaded = fa_runner.load_model(run.result["folder"], raw=True)
    side, mean, deviation = (24, 0.3, 0.2) if arch == "resnet" else (16, 0.5, 0.2)
    inputs = loaded.encode(Image.new("RGB", (40, 30), (0, 0, 255)))
    torch.testing.assert_close(inputs[0, 2], torch.full((side, side), (1 - mean) / deviation))
    assert loaded.predict(files / "photos" / "a" / "0.png")[0] in "abc"
    if arch == "resnet":
        source = timm.create_model(f"local-dir:{files}/resnet", pretrained=True).conv1[0]
        assert loaded.model.conv1[0].weight.equal(source.weight)
        assert not loaded.model.bn1.running_mean.any()  # as in the files
        trained = fa_run(*model, *photos[2:], "mode=BP").weights
        assert not trained["bn1.running_mean"].any()
        assert trained["bn1.bias"].any()
        fresh = fa_run(*model, *photos[2:], "mode=BP", "model.pretrained=false").weights
        assert fresh["bn1.running_mean"].any()
    np.savez("grey.npz", x=np.random.default_rng(0).random((30, 8, 8)), y=np.arange(30) % 2)
    grey = fa_run(*model, "dataset=npz", "dataset.path=grey.npz", "dataset.image_size=32").result
    assert read_checkpoint(grey)["input_shape"] == (3, 32, 32)
    assert fa_runner.load_model(grey["folder"], raw=True)(np.ones((2, 8, 8))).shape == (2, 2)


def test_torchvisions_weights_get_a_new_output_layer(fa_run, photos, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    name = Path(torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url).name
    (tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    weights = torchvision.models.squeezenet1_1().state_dict()
    torch.save(weights, tmp_path / "hub" / "checkpoints" / name)
    model = ("model=torchvision", "model.arch=squeezenet1_1", "dataset.image_size=32")
    for asked in ("model.pretrained=true", "+model.weights=IMAGENET1K_V1"):
        result = fa_run(*model, *photos[2:], asked, "mode=shallow").result
        loaded = fa_runner.load_model(result["folder"])
        assert loaded.features[0].weight.equal(weights["features.0.weight"])
        assert (loaded.classifier[1].out_channels, result["config"]["batch_size"]) == (3, 16)
    assert fa_run(*model, *photos[2:], "mode=shallow").result["config"]["batch_size"] == 64


def test_without_its_weights_a_model_starts_from_the_seed(fa_run, files, plays, photos):
    fresh = fa_run(*plays, *UNTRAINED, "model.pretrained=false")
    source = transformers.AutoModel.from_pretrained(files / "gpt").wte.weight
    assert not fresh.weights["lm_head.weight"].allclose(source, atol=0.01)
    assert fresh.result["config"]["batch_size"] == 16
    small = ("model.arch=test_vit", "model.pretrained=false", "dataset.image_size=32")
    assert fa_run(*photos, *small).weights["pos_embed"].shape[1] == 5


def test_other_weights_are_another_run(fa_run, files, plays):
    own = (*plays, f"model.arch={shutil.copytree(files / 'gpt', 'gpt')}", "mode=BP")
    first = fa_run(*own)
    assert "skipped" in fa_run(*own, into=first.folder).out
    config = transformers.AutoConfig.from_pretrained("gpt")
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt")
    rows = fa_run(*own, into=first.folder).table
    assert [row["n"] for row in rows] == ["1", "1"]


def test_frozen_weights_are_written_once_and_a_stopped_run_goes_on(fa_run, reviews, monkeypatch):
    command = (*reviews, "mode=shallow", "epochs=3", "checkpoint_seconds=0")
    whole = fa_run(*command).result
    written = interrupt_write(monkeypatch, 4)
    resumed = fa_run(*command, into=fa_run(*command).folder)
    assert "resuming" in resumed.out and written.count("frozen.pt") == 1
    assert set(read_checkpoint(whole)["model"]) == {"classifier.weight", "classifier.bias"}
    states = (fa_runner.load_model(r["folder"]).state_dict() for r in (whole, resumed.result))
    torch.testing.assert_close(*states, atol=0, rtol=0)
    again = fa_run(*reviews, f"init_from={whole['folder']}", "epochs=0").result
    assert again["test_loss"] == whole["test_loss"]
    (whole["folder"] / "frozen.pt").unlink()
    with pytest.raises(fa_runner.SetupError, match=r"frozen\.pt"):
        fa_runner.load_model(whole["folder"])


def test_tokens_and_characters_never_share_a_table(fa_run, files, plays):
    both = ("-m", *plays, "model=hf,gru", "mode=BP")
    assert "per character" in fa_run.error(*both)
    shared = fa_run(*both, f"dataset.tokenizer={files}/gpt")
    assert len(shared.table) == 2
    fa_run(*plays[2:], "model=gru", "mode=BP", into=shared.folder)
    assert report.main([str(shared.folder)]) == 0
    units = {"hf" in row["model"] for row in shared.table}
    assert units in ({False}, {False, True}) and len(shared.table) == len(units)
    assert "are left out, since those here are per" in (shared.folder / "paper.md").read_text()


def test_what_cannot_work_is_refused_by_its_cause(fa_run, files, plays, reviews, photos):
    shutil.copytree(files / "gpt", "own")
    config = json.loads(Path("own/config.json").read_text())
    code = {"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}
    Path("own/config.json").write_text(json.dumps(config | code))
    Path("own/code.py").write_text("open('ran', 'w')")
    shutil.copytree(files / "gpt", "deeper")
    Path("deeper/config.json").write_text(json.dumps(config | {"n_layer": 3}))
    tokens = np.random.default_rng(0).integers(0, 50, (20, 5))
    np.savez("same.npz", x=tokens, y=tokens)
    np.savez("scaled.npz", x=np.random.default_rng(0).normal(size=(20, 8, 8)), y=tokens[:, 0] % 2)
    for command, cause in [
        ((*plays, "model.arch=own"), "own code is never run"),
        ((*plays, "model.arch=deeper"), "nothing that fits transformer.h.2"),
        ((*plays, f"model.arch={files}/bert"), "both directions"),
        ((*plays, "model.arch=./absent"), "is not a folder"),
        ((*plays, "model.arch=nobody/nothing"), "hub cannot be reached"),
        ((*plays, "dataset.context=33"), "at most 32 tokens"),
        ((*plays, "+model.n_layers=1"), "Did you mean 'n_layer'"),
        ((*plays[:2], "dataset=npz", "dataset.path=same.npz"), "Shift the targets"),
        ((*plays[:2], *photos[2:]), "reads tokens"),
        ((*reviews, "dataset.text_column=null"), "Set dataset.text_column"),
        (reviews[2:], "needs model=hf"),
        ((*photos, "model.arch=resnet18x"), "Did you mean 'resnet18"),
        ((*photos, "model.arch=resnet18.a1_in1"), "Did you mean 'resnet18.a1_in1k'"),
        ((*photos, "model=hf"), "Use model=timm"),
        ((*photos[:2], "dataset=npz", "dataset.path=scaled.npz"), "dataset.standardize=false"),
    ]:
        assert cause in fa_run.error(*command)
    assert not Path("ran").exists()


def test_a_name_that_the_hub_lacks_and_a_missing_extra(fa_run, plays, photos, hub, monkeypatch):
    class Absent(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Absent) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        assert "Check the name" in fa_run.error(*plays, "model.arch=nobody/nothing")
        server.shutdown()
    monkeypatch.setitem(sys.modules, "timm", None)
    assert "extra `timm`" in fa_run.error(*photos)


def test_dataset_vocabulary_sizes_the_embedding_and_the_output(fa_run):
    tokens = np.random.default_rng(0).integers(0, 30, (40, 6))
    np.savez("tokens.npz", x=tokens[:, :-1], y=tokens[:, 1:])
    command = ("dataset=npz", "dataset.path=tokens.npz", "model=gru")
    weights = fa_run(*command, "dataset.vocabulary=50").weights
    assert len(weights["embed.weight"]) == len(weights["fc.weight"]) == 50
    assert "tokens below" in fa_run.error(*command, "dataset.vocabulary=20")


def test_your_own_data_may_carry_masks_and_your_own_model_give_a_structure(fa_run, files):
    model = ("model=custom", "model._target_=user_code.Tagger", "--config-dir", USER_CONF)
    data = ("dataset=custom", "dataset._target_=user_code.sentences", "mode=DFA")
    runs = (fa_run(*model, *data, f"+dataset.length={n}").weights for n in (6, 9))
    torch.testing.assert_close(*runs)


@pytest.mark.zoo
@pytest.mark.download
def test_distilgpt2_has_its_own_perplexity(fa_run, hub):
    shutil.copy(Path(__file__).parents[2] / "LICENSE", "text.txt")
    arch, data = "distilbert/distilgpt2", ("dataset=text", "dataset.path=text.txt")
    sizes = ("dataset.context=32", "dataset.test_fraction=0.9", "val_fraction=0", "batch_size=3")
    result = fa_run("model=hf", f"model.arch={arch}", *data, *sizes, *UNTRAINED).result
    tokens = tokens_of(arch, "text.txt")
    expected = perplexity_by_transformers(arch, tokens[-round(0.9 * len(tokens)) :], 32)
    assert result["test_perplexity"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.zoo
@pytest.mark.download
def test_distilbert_and_resnet18_keep_their_features(fa_run, reviews, photos, hub):
    arch = "distilbert/distilbert-base-uncased"
    run = fa_run(*reviews, f"model.arch={arch}", *UNTRAINED).result
    ours, text = fa_runner.load_model(run["folder"], raw=True), "A fine film."
    given = transformers.AutoTokenizer.from_pretrained(arch)(text, return_tensors="pt").input_ids
    assert ours.encode(text).equal(given)
    theirs = transformers.AutoModel.from_pretrained(arch)
    torch.testing.assert_close(ours.model.distilbert(given)[0], theirs(given)[0])

    run = fa_run(*photos, "model.arch=resnet18.a1_in1k", *UNTRAINED).result
    ours = fa_runner.load_model(run["folder"], raw=True)
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    picture = Image.new("RGB", (300, 300), (10, 120, 250))
    maps = ours.model.conv1(ours.encode(picture)), theirs.conv1(transform(picture)[None])
    assert F.mse_loss(*maps) < 1e-8
