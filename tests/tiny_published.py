"""Tiny models as their libraries would publish them, and data for them."""

from pathlib import Path

import numpy as np
import pandas as pd
import tokenizers
import torch
import transformers
from PIL import Image

import fa_runner
from fa_runner.config.settings import checked
from fa_runner.training.setup.data import load_data

transformers.utils.logging.disable_progress_bar()  # which would pass for a line of an error

SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "cls_token": "<cls>"}
NUMBERS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
VOCABULARY = len(SPECIAL) + 256
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LAYERS = SMALL | {"intermediate_size": 16}
UNTRAINED = ("mode=shallow", "lr=1e-30", "optimizer=sgd", "alignment.every=0")
TABLE = ("dataset=csv", "dataset.path=t.csv", "dataset.text_column=text", "dataset.target=label")
FOLDER = ("dataset=folder", "dataset.path=photos")
HF = ("model=hf", "model.arch=m")
TEXTS = ["tea", " a space first", "ﬁne … ｗide", "last  ", "x² and ½", "é or e\u0301"]


def save_tokenizer(template="<s> $A </s>", folder="m", **options):
    """It has a token for each byte, so that any change to a text shows."""
    names = [*SPECIAL.values(), *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    own = tokenizers.Tokenizer(tokenizers.models.BPE({it: n for n, it in enumerate(names)}, []))
    own.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    added = [(name, number) for number, name in enumerate(SPECIAL.values())]
    own.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=added)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=own, **SPECIAL, **options)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_model(kind, model_type, **options):
    """`kind` is as in AutoModelFor…."""
    config = transformers.AutoConfig.for_model(model_type, **options)
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    model.save_pretrained("m")
    return model.eval()


def save_text_model(kind, model_type, **options):
    usual = {"vocab_size": VOCABULARY, "initializer_range": 0.3, **NUMBERS}
    return save_model(kind, model_type, **usual | options)


def write_table(labels=("0", "1"), texts=TEXTS):
    """The texts, and 24 rows in all."""
    texts = [*texts, *(f"{'ab' * (n % 7)} {n}" for n in range(24 - len(texts)))]
    table = pd.DataFrame({"label": np.resize(labels, 24), "text": texts})
    table.to_csv("t.csv", index=False)
    return texts


def write_photos(classes=("0", "1")):
    """Of noise, in several sizes and proportions."""
    random = np.random.default_rng(0)
    paths = []
    for number in range(12):
        path = Path("photos", classes[number % len(classes)], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 160, (*random.integers(20, 90, 2), 3)) + np.array([90, 40, 0])
        Image.fromarray(pixels.astype(np.uint8)).save(path)
        paths.append(path)
    return paths


def loaded(outcome):
    return fa_runner.load_model(outcome.result["folder"], raw=True)


def batches_of(outcome):
    """The inputs and targets of each split, as the run had them."""
    splits = load_data(checked(outcome.result["config"])).split(0, torch.device("cpu"))
    return [split.head(1000) for split in (splits.train, splits.val, splits.test)]
