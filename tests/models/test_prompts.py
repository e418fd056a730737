"""Classifying through a prompt, against transformers' own language models."""

import copy
import dataclasses
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from commands import interrupt_write, read_checkpoint
from huggingface_hub import constants
from loops import loop_on
from nets import ALL_MODES, in_zoo
from tiny_published import (
    HF,
    LAYERS,
    NUMBERS,
    SMALL,
    SPECIAL,
    TABLE,
    loaded,
    save_model,
    write_table,
)
from torch.nn import functional as F

import fa_runner
from fa_runner.data.prompts import Prompt
from fa_runner.data.tokens import Reader, Tokenizer
from fa_runner.errors import SetupError
from fa_runner.models.published import look_up
from fa_runner.models.published.from_transformers import hf
from fa_runner.models.published.heads import has_new_output, output_layers
from fa_runner.store.format import run_name

TEMPLATE = "{text} It was {label}."
WORDS = {0: "bad", 1: "good"}
PROMPT = (f"dataset.prompt='{TEMPLATE}'", "dataset.label_words={0:bad,1:good}")
TEXTS = ["tea", " a space first", "last  ", "{label} and {text} {0}", "a longer text than those"]
VOCABULARY = 300
UNTRAINED = ("mode=untrained",)
CPU = torch.device("cpu")
NO_DROPOUT = {
    "roberta": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}
GROUPED = LAYERS | {"num_key_value_heads": 2, "head_dim": 8}
MODELS = {
    "roberta": ("MaskedLM", LAYERS),
    "gpt2": ("CausalLM", SMALL),
    "bert": ("MaskedLM", LAYERS),
    "distilbert": ("MaskedLM", SMALL | {"hidden_dim": 16}),
    "albert": ("MaskedLM", LAYERS | {"embedding_size": 8}),
    "electra": ("MaskedLM", LAYERS | {"embedding_size": 8}),
    "modernbert": ("MaskedLM", LAYERS | {"cls_token_id": 0, "sep_token_id": 2}),
    "esm": ("MaskedLM", LAYERS),  # adds its bias behind the layer
    "llama": ("CausalLM", LAYERS),
    "opt": ("CausalLM", SMALL | {"ffn_dim": 16, "word_embed_proj_dim": 8}),
    "phi": ("CausalLM", LAYERS),
    "gemma2": ("CausalLM", GROUPED | {"final_logit_softcapping": 0.5}),
    "cohere": ("CausalLM", LAYERS | {"logit_scale": 0.25}),
}


def save_tokenizer(template="<s> $A </s>", **options):
    """Like RoBERTa's. "good" is another token at the start of a text than behind a space."""
    own = tokenizers.ByteLevelBPETokenizer()
    special = list(SPECIAL.values())
    own.train_from_iterator(
        ["good It was good bad fine", "bad"], min_frequency=1, special_tokens=special
    )
    added = [(name, number) for number, name in enumerate(special)]
    own.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=added)
    mask = tokenizers.AddedToken("<mask>", lstrip=True, special=True)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=own._tokenizer, **SPECIAL | {"mask_token": mask} | options
    )
    tokenizer.save_pretrained("m")
    return tokenizer


def save(model_type, kind=None, **more):
    usual_kind, options = MODELS.get(model_type, (None, {}))
    torch.manual_seed(0)
    options = options | NUMBERS | more
    model = save_model(kind or usual_kind, model_type, vocab_size=VOCABULARY, **options)
    # Biases are zero at first, where losing one would not show.
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained("m")
    return model


@torch.no_grad()
def library_logits(model, tokenizer, texts, template=TEMPLATE, words=("Ġbad", "Ġgood")):
    rows = []
    for text in texts:
        if type(model).__name__.endswith("MaskedLM"):
            tokens = tokenizer(template.format(text=text, label="<mask>")).input_ids
            position = tokens.index(tokenizer.mask_token_id)
        else:
            shown = template.partition(" {label}")[0].format(text=text)
            tokens = [0, *tokenizer(shown, add_special_tokens=False).input_ids]
            position = -1
        rows.append(model(torch.tensor([tokens])).logits[0, position])
    return torch.stack(rows)[:, tokenizer.convert_tokens_to_ids(list(words))]


def prompt_of(template=TEMPLATE, words=WORDS, classes=("0", "1"), is_masked=True):
    tokenizer = Tokenizer.of("m", None, Reader())
    return Prompt.of(template, words, classes, tokenizer, is_masked), tokenizer


def tokens_of(text, template=TEMPLATE, context=128, is_masked=True):
    prompt, tokenizer = prompt_of(template, is_masked=is_masked)
    return prompt.samples(tokenizer, {"line 1": text}, context)[0][0].tolist()


@pytest.mark.parametrize("model_type", ["roberta", "gpt2", *in_zoo(*list(MODELS)[2:])])
def test_zero_shot_logits_are_the_librarys(fa_run, model_type):
    tokenizer = save_tokenizer()
    model = save(model_type)
    texts = write_table(texts=TEXTS)
    shutil.copy("t.csv", "held.csv")
    run = fa_run(
        *HF, *TABLE, *PROMPT, *UNTRAINED, "dataset.test_path=held.csv", "dataset.group=none"
    )
    expected = library_logits(model, tokenizer, texts)
    labels = torch.arange(24) % 2
    loss = F.cross_entropy(expected, labels).item()
    assert run.result["test_loss"] == pytest.approx(loss, rel=1e-4)
    assert "Zero-shot" in (run.folder / "paper.md").read_text("utf-8")

    shutil.rmtree("m")
    predictor = loaded(run)
    torch.testing.assert_close(predictor(texts), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(predictor(texts[0]), expected[:1], atol=1e-4, rtol=1e-4)
    assert list(predictor.predict(texts)) == [str(int(it)) for it in expected.argmax(1)]
    assert type(predictor.model) is type(model)
    assert not has_new_output(predictor.model)
    (layer,) = output_layers(predictor.model).values()
    assert layer is predictor.model.get_output_embeddings()
    assert layer.out_features == 2


def test_only_a_pretrained_model_is_called_zero_shot(fa_run):
    save_tokenizer()
    save("gpt2")
    write_table()
    run = fa_run("-m", *HF, *TABLE, *PROMPT, *UNTRAINED, "model.pretrained=true,false")
    rows = [line.split()[:2] for line in run.out.splitlines()]
    assert ["zero-shot", "true"] in rows
    assert ["untrained", "false"] in rows


def test_a_loaded_model_refuses_a_text_without_its_mask(fa_run):
    tokenizer = save_tokenizer()
    library = save("roberta")
    write_table()
    model = fa_runner.load_model(fa_run(*HF, *TABLE, *PROMPT, *UNTRAINED).folder)
    texts = ["tea", "a longer one"]
    given = tokenizer([f"{it} It was <mask>." for it in texts], padding=True, return_tensors="pt")
    expected = library_logits(library, tokenizer, texts)
    torch.testing.assert_close(model(**given).logits, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(SetupError, match="each text needs one mask"):
        model(**tokenizer("tea", return_tensors="pt"))


@pytest.mark.zoo
@pytest.mark.download
@pytest.mark.parametrize(
    ("arch", "kind"),
    [
        ("distilbert/distilroberta-base", "MaskedLM"),
        ("distilbert/distilbert-base-uncased", "MaskedLM"),
        ("distilbert/distilgpt2", "CausalLM"),
        ("HuggingFaceTB/SmolLM2-135M", "CausalLM"),
    ],
)
def test_published_models_have_their_own_zero_shot_logits(fa_run, monkeypatch, arch, kind):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    texts = [*TEXTS, "A fine film, and a moving one.", "Two dull hours that I won't get back!"]
    write_table(texts=texts)
    words = "dataset.label_words={0:terrible,1:great}"
    run = fa_run("model=hf", f"model.arch={arch}", *TABLE, PROMPT[0], words, *UNTRAINED)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arch)
    auto = getattr(transformers, f"AutoModelFor{kind}")
    model = auto.from_pretrained(arch, dtype=torch.float32)
    rows = tokenizer(" terrible great", add_special_tokens=False).input_ids
    ending = f" {tokenizer.mask_token}." if kind == "MaskedLM" else ""
    for text, found in zip(texts, loaded(run)(texts), strict=True):
        tokens = tokenizer(f"{text} It was{ending}").input_ids
        position = tokens.index(tokenizer.mask_token_id) if ending else -1
        expected = model(torch.tensor([tokens])).logits[0, position, rows]
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.zoo
def test_the_label_may_come_first_for_a_masked_model(fa_run):
    tokenizer = save_tokenizer()
    model = save("roberta")
    texts = write_table(texts=TEXTS)
    template = "{label}: {text}"
    run = fa_run(*HF, *TABLE, f"dataset.prompt='{template}'", PROMPT[1], *UNTRAINED)
    expected = library_logits(model, tokenizer, texts, template, ("bad", "good"))
    torch.testing.assert_close(loaded(run)(texts), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "layer"), [("roberta", "lm_head.decoder"), *in_zoo(("gpt2", "lm_head"))]
)
def test_shallow_trains_only_the_label_words_rows(fa_run, model_type, layer):
    save_tokenizer()
    before = save(model_type).state_dict()
    write_table()
    run = fa_run(*HF, *TABLE, *PROMPT, "mode=shallow", "lr=0.1")
    rows = list(prompt_of()[0].tokens)
    for name, weight in loaded(run).model.state_dict().items():
        if name.rpartition(".")[0] == layer:
            assert weight.shape == before[name][rows].shape
            assert not torch.equal(weight, before[name][rows])
        else:
            assert torch.equal(weight, before[name]), name


@pytest.mark.zoo
@pytest.mark.parametrize("model_type", ["roberta", "gpt2"])
@pytest.mark.parametrize("mode", ["DFA", "local", "FA", "MeZO", "NP"])
def test_each_rule_trains_the_model_through_the_prompt(fa_run, model_type, mode):
    save_tokenizer()
    before = save(model_type).state_dict()
    write_table()
    run = fa_run(*HF, *TABLE, *PROMPT, f"mode={mode}", "lr=1e-3")
    after = loaded(run).model.state_dict()
    inner = next(name for name in after if name.endswith(("query.weight", "c_attn.weight")))
    assert not torch.equal(after[inner], before[inner])


def loop_under(*settings):
    return loop_on(CPU, *HF, *TABLE, *PROMPT, "batch_size=4", *settings)


def step_on_short_texts(loop, trims=True):
    """The batch, which is padded. Its gradients are left in the model."""
    train = dataclasses.replace(loop.splits.train, trims=trims)
    rows = train.lengths().argsort(stable=True)[[8, 0, 4, 2]]
    inputs, targets = next(train.batches([rows]))
    assert (inputs < 0).any()
    loop.step.gradients(loop.examples()[0]._replace(inputs=inputs, targets=targets, indices=rows))
    return inputs, targets


def gradients_of(model):
    return {name: it.grad for name, it in model.named_parameters() if it.grad is not None}


@pytest.mark.parametrize("model_type", ["roberta", "gpt2"])
def test_backprops_gradients_are_those_of_the_whole_language_model(fa_run, model_type):
    tokenizer = save_tokenizer()
    model = save(model_type, tie_word_embeddings=False, **NO_DROPOUT[model_type])
    write_table()
    loop = loop_under("mode=BP")
    inputs, targets = step_on_short_texts(loop)
    rows = list(prompt_of()[0].tokens)
    for padded, target in zip(inputs, targets, strict=True):
        tokens = padded[padded >= 0].tolist()
        position = tokens.index(tokenizer.mask_token_id) if model_type == "roberta" else -1
        logits = model(torch.tensor([tokens])).logits[0, position, rows]
        (F.cross_entropy(logits, target) / len(inputs)).backward()
    expected = gradients_of(model)
    for name in ("lm_head.weight", "lm_head.decoder.weight", "lm_head.decoder.bias"):
        if name in expected:
            expected[name] = expected[name][rows]
    torch.testing.assert_close(gradients_of(loop.parts.model), expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("mode", ["DFA", "local"])
def test_each_real_position_gets_the_signal_of_its_text(fa_run, mode):
    """A normalisation's bias at a tap has the sum of that tap's signals as its gradient."""
    save_tokenizer()
    save("roberta", **NO_DROPOUT["roberta"])
    write_table()
    options = ["mode.fixed_head=true"] if mode == "local" else []
    loop = loop_under(f"mode={mode}", *options)
    model = loop.parts.model
    rule = loop.parts.rule
    inputs, targets = step_on_short_texts(loop)
    real = inputs >= 0
    tap = "roberta.encoder.layer.0.output.LayerNorm"
    seen = []
    model.get_submodule(tap).register_forward_hook(lambda *call: seen.append(call[2]))
    with torch.no_grad():
        error = (model(inputs).softmax(1) - F.one_hot(targets, 2)) / len(inputs)
    if mode == "DFA":
        expected = real.sum(1).float() @ error @ rule.feedback[tap]
    else:
        activity = seen[0][real].requires_grad_()
        labels = targets.repeat_interleave(real.sum(1))
        loss = F.cross_entropy(rule.modules[tap](activity), labels)
        expected = torch.autograd.grad(loss, activity)[0].sum(0)
    torch.testing.assert_close(model.get_submodule(tap).bias.grad, expected, atol=1e-5, rtol=1e-3)


# NP and noisyDFA draw a number for each position, so a narrower batch has other draws.
COMPARED = sorted(set(ALL_MODES) - {"NP", "noisyDFA"})


@pytest.mark.zoo
@pytest.mark.parametrize("model_type", ["roberta", "gpt2"])
@pytest.mark.parametrize("mode", COMPARED)
def test_each_rule_is_refused_or_has_one_gradient_at_any_width(fa_run, model_type, mode):
    save_tokenizer()
    save(model_type, **NO_DROPOUT[model_type])
    write_table()
    if mode in ("FF", "PEPITA", "SoftHebb") or (mode, model_type) == ("DTP", "roberta"):
        with pytest.raises(SetupError, match=r"no meaning for tokens|has no inverse"):
            loop_under(f"mode={mode}")
        return
    narrow, wide = (loop_under(f"mode={mode}") for _ in range(2))
    assert narrow.splits.train.trims
    if mode in ("EP", "PCALM", "MeZO"):  # they magnify a small difference, and its rounding too
        narrow.parts.model.double()
        wide.parts.model.double()
    assert step_on_short_texts(narrow)[0].shape < step_on_short_texts(wide, False)[0].shape
    expected = gradients_of(wide.parts.model)
    assert any(gradient.any() for gradient in expected.values())
    torch.testing.assert_close(gradients_of(narrow.parts.model), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.zoo
@pytest.mark.parametrize("settings", ["mode=shallow", "mode=DFA", "mode=MeZO model.lora=2"])
def test_a_stopped_run_goes_on(fa_run, monkeypatch, settings):
    save_tokenizer()
    save("roberta")
    texts = write_table()
    command = (*HF, *TABLE, *PROMPT, *settings.split(), "epochs=3", "batch_size=6", "lr=1e-3")
    command += ("checkpoint_seconds=0",)
    whole = fa_run(*command)
    interrupt_write(monkeypatch, 4)
    resumed = fa_run(*command, into=fa_run(*command).folder)
    assert "resuming" in resumed.out
    torch.testing.assert_close(resumed.weights, whole.weights, atol=0, rtol=0)
    expected = loaded(whole)(texts)
    shutil.rmtree("m")
    assert torch.equal(loaded(resumed)(texts), expected)


def test_a_head_that_cannot_be_cut_down_is_refused(fa_run):
    save_tokenizer()
    sizes = {"embedding_size": 8, "intra_bottleneck_size": 8, "true_hidden_size": 8}
    save("mobilebert", "MaskedLM", **LAYERS, **sizes)
    published = look_up({"_target_": "fa_runner.models.hf", "arch": "m"})
    prompt = prompt_of()[0].for_encoding()
    with pytest.raises(SetupError, match="cannot be cut down to the label words"):
        hf((8,), 2, published=published, arch="m", vocabulary=VOCABULARY, **prompt)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("is_masked", [True, False])
def test_a_long_text_is_cut_and_the_prompt_is_not(fa_run, side, is_masked):
    tokenizer = save_tokenizer(truncation_side=side)
    kept = "012" if side == "right" else "789"
    ending = " <mask>.</s>" if is_masked else ""
    expected = tokenizer(f"<s>Q:{kept} It was{ending}", add_special_tokens=False).input_ids
    assert tokens_of("0123456789", f"Q:{TEMPLATE}", len(expected), is_masked) == expected
    with pytest.raises(SetupError, match="leaves no room for a text"):
        tokens_of("0123456789", f"Q:{TEMPLATE}", len(expected) - 3, is_masked)


@pytest.mark.parametrize("text", ["a <mask> b", "<mask>", "<mask> <mask>"])
def test_the_masks_string_in_a_text_stays_text(fa_run, text):
    tokenizer = save_tokenizer()
    spelled = tokenizer(f"Q:\n{text} It was", split_special_tokens=True).input_ids[:-1]
    ending = tokenizer("<mask>.").input_ids[1:]
    assert tokens_of(text, f"Q:\n{TEMPLATE}") == spelled + ending


def test_a_line_break_may_be_typed_in_the_prompt_but_not_in_a_text(fa_run):
    tokenizer = save_tokenizer()
    expected = tokenizer("Q:\na\\nb It was <mask>.").input_ids
    assert tokens_of(r"a\nb", rf"Q:\n{TEMPLATE}") == expected


@pytest.mark.parametrize(
    ("keys", "classes"),
    [
        ((0, 1), ("0", "1")),
        ((-1.0, "1"), ("-1", "1")),
        ((0.5, 1), ("0.5", "1.0")),
        (("no", "yes"), ("no", "yes")),
        (("false", "true"), ("no", "yes")),
        ((False, True), ("FALSE", "TRUE")),
    ],
)
def test_a_word_finds_its_class_however_the_key_was_read(fa_run, keys, classes):
    save_tokenizer()
    words = {keys[1]: "good", keys[0]: "bad"}
    assert prompt_of(words=words, classes=classes)[0].words == ("bad", "good")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"words": {0: "bad", 1: "goodx"}}, r"'goodx' is 2 tokens.*'Ġgood', 'x'"),
        ({"words": {0: "bad", 1: "bad"}}, "classes 0, 1 the same token"),
        ({"words": {0: "bad"}}, "no word for the class 1"),
        ({"words": WORDS | {2: "fine"}}, "a word for 2, which is no class"),
        ({"words": WORDS | {"1.0": "fine"}}, "gives the class 1 two words"),
        ({"words": {0: False, 1: "good"}}, "in quotes"),
        ({"words": {0: "<mask>", 1: "good"}}, "does not know '<mask>'"),
        ({"template": "It was {label}."}, "each once"),
        ({"template": "{text}"}, "each once"),
        ({"template": "{text} {text} {label}"}, "each once"),
        ({"template": "{title} {text} {label}"}, "has {title}"),
        ({"template": "{text!r} {text} {label}"}, "has {text!r}"),
        ({"template": "{text} <mask> {label}"}, "Leave <mask> out"),
        ({"template": "{text} go{label}", "words": {0: "od", 1: "x"}}, "merges"),
        ({"template": "{label}: {text}", "is_masked": False}, "sees only what stands before"),
    ],
)
def test_a_prompt_that_cannot_be_scored_is_refused(fa_run, options, cause):
    save_tokenizer()
    with pytest.raises(SetupError, match=cause):
        prompt_of(**options)


def test_words_of_a_word_piece_tokenizer(fa_run):
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "bad", "good"]
    transformers.BertTokenizer(vocab={it: n for n, it in enumerate(names)}).save_pretrained("m")
    assert prompt_of(words={0: "Bad", 1: "good"})[0].tokens == (5, 6)
    with pytest.raises(SetupError, match=r"does not know 'fine' as a word, and gives \[UNK\]"):
        prompt_of(words={0: "bad", 1: "fine"})
    with pytest.raises(SetupError, match="the same token, 'good'"):
        prompt_of(words={0: "Good", 1: "good"})


T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
OTHER_MODEL = "needs model=hf with a masked or a causal language model"


@pytest.mark.parametrize(
    ("model", "arguments", "cause"),
    [
        (("roberta",), (*HF, PROMPT[0]), "need each other"),
        (("roberta",), (*HF, PROMPT[1]), "need each other"),
        (("roberta",), (*HF, *PROMPT, "dataset.task=regression"), "the target has amounts"),
        (("roberta",), (*HF, *PROMPT, "dataset.task=multilabel"), "several labels a row"),
        (("roberta",), ("model=lstm", "dataset.tokenizer=m", *PROMPT), OTHER_MODEL),
        (("roberta", "SequenceClassification"), (*HF, *PROMPT), "needs the trained head"),
        (("gpt2", "SequenceClassification"), (*HF, *PROMPT), "needs the trained head"),
        (("roberta", "QuestionAnswering"), (*HF, *PROMPT), "needs the trained head"),
        (("gpt2", "QuestionAnswering"), (*HF, *PROMPT), "needs the trained head"),
    ],
)
def test_a_run_that_has_no_use_for_a_prompt_is_refused(fa_run, model, arguments, cause):
    save_tokenizer()
    save(*model)
    write_table()
    assert cause in fa_run(*TABLE, *arguments).err


@pytest.mark.zoo
def test_other_kinds_of_model_are_refused(fa_run):
    save_tokenizer()
    write_table()
    save("t5", "Seq2SeqLM", **T5)
    assert OTHER_MODEL in fa_run(*HF, *TABLE, *PROMPT).err
    save_model("ImageClassification", "vit", image_size=16, patch_size=8, **LAYERS)
    assert OTHER_MODEL in fa_run(*HF, *TABLE, *PROMPT).err


def test_runs_with_and_without_a_prompt_have_one_split_and_one_table(fa_run):
    save_tokenizer()
    save("roberta")
    write_table(texts=["a copy"] * 4)
    plain = fa_run(*HF, *TABLE, "mode=shallow")
    words = "dataset.label_words={0:bad,1:good},{0:bad,1:fine}"
    prompted = fa_run("-m", *HF, *TABLE, "mode=shallow", PROMPT[0], words, into=plain.folder)
    results = prompted.results
    assert len(results) == 3
    assert results[0]["data"] == results[1]["data"] == results[2]["data"]
    traces = [read_checkpoint(result)["trained_on"]["digests"] for result in results]
    assert torch.equal(traces[0], traces[1])
    assert torch.equal(traces[0], traces[2])
    rows = {(row["dataset.prompt"], row["dataset.label_words.1"]) for row in prompted.table}
    assert {(TEMPLATE, "good"), (TEMPLATE, "fine")} < rows

    (unprompted,) = (it for it in results if not it["config"]["dataset"]["prompt"])
    stored_before = copy.deepcopy(unprompted)
    del stored_before["config"]["dataset"]["prompt"]
    del stored_before["config"]["dataset"]["label_words"]
    assert run_name(stored_before) == Path(unprompted["folder"]).name


def test_a_run_keeps_its_name_though_its_classes_were_read_as_flags(fa_run):
    save_tokenizer()
    save("gpt2")
    write_table(labels=("True", "False"))
    words = "dataset.label_words={true:good,false:bad}"
    result = fa_run(*HF, *TABLE, PROMPT[0], words, *UNTRAINED).result
    assert run_name(result) == result["folder"].name


@pytest.mark.zoo
def test_init_from_keeps_each_words_row(fa_run):
    save_tokenizer()
    save("roberta")
    texts = write_table()
    first = fa_run(*HF, *TABLE, *PROMPT, "mode=BP", "lr=0.01")
    start = (*HF, *TABLE, *UNTRAINED, f"init_from={first.result['folder']}")
    trained = loaded(first)
    torch.testing.assert_close(loaded(fa_run(*start, *PROMPT))(texts), trained(texts))

    swapped = fa_run(
        *start, "dataset.prompt='{text} {label}'", "dataset.label_words={0:good,1:bad}"
    )
    predictor = loaded(swapped)
    inputs = predictor.encode(texts)
    assert inputs.shape[1] < trained.encode(texts).shape[1]
    torch.testing.assert_close(predictor(texts), trained.model(inputs).logits.flip(1))

    assert "only the words bad, good" in fa_run(*start).err
    assert "only the words" in fa_run(*start, PROMPT[0], "dataset.label_words={0:bad,1:fine}").err
    plain = fa_run(*HF, *TABLE, *UNTRAINED).result["folder"]
    assert "without dataset.prompt" in fa_run(*HF, *TABLE, *PROMPT, f"init_from={plain}").err
