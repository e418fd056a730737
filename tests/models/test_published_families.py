"""For each family, our inputs and logits are those of the model's own library."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from nets import in_zoo
from PIL import Image
from tiny_published import (
    FOLDER,
    HF,
    LAYERS,
    SMALL,
    TABLE,
    UNTRAINED,
    batches_of,
    loaded,
    save_model,
    save_text_model,
    save_tokenizer,
    write_photos,
    write_table,
)

from fa_runner.data.source import IGNORED

DECODER = LAYERS | {"num_key_value_heads": 2}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
T5 |= {"decoder_start_token_id": 1}
BART = {"d_model": 16, "init_std": 0.3, "id2label": {0: "0", 1: "1"}}
for part in ("encoder", "decoder"):
    BART |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 16}
LEFT = {"padding_side": "left", "truncation_side": "left"}
TYPED = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}

# The model's config, the tokenizer's template, and its options.
TEXT = {
    "bert": (LAYERS, "<cls> $A </s>", TYPED),
    "roberta": (LAYERS | {"max_position_embeddings": 14}, "<s> $A </s>", {}),
    "mpnet": (LAYERS | {"max_position_embeddings": 14}, "<s> $A </s>", {}),
    "distilbert": (SMALL | {"hidden_dim": 16}, "<cls> $A </s>", {}),
    "albert": (LAYERS | {"embedding_size": 8}, "<cls> $A </s>", {}),
    "electra": (LAYERS | {"embedding_size": 8}, "<cls> $A </s>", LEFT),
    "deberta-v2": (LAYERS | {"pooler_hidden_size": 16}, "<cls> $A </s>", {}),
    "xlnet": (SMALL | {"d_inner": 16, "d_head": 8}, "$A </s> <cls>:2", LEFT | TYPED),
    "gpt2": (SMALL | {"pad_token_id": None}, "$A", LEFT),
    "llama": (DECODER | {"pad_token_id": None, "eos_token_id": [2, 3]}, "<s> $A", LEFT),
    "qwen2": (DECODER, "$A", {}),
    "opt": (SMALL | {"ffn_dim": 16, "word_embed_proj_dim": 16}, "<s> $A", {}),
    "bloom": (SMALL, "$A", LEFT),
    "t5": (T5, "$A </s>", {}),
    "bart": (BART, "<s> $A </s>", {}),
}


def cases(families, *quick):
    return [*quick, *in_zoo(*(name for name in families if name not in quick))]


@pytest.mark.parametrize("family", cases(TEXT, "roberta", "xlnet"))
def test_texts(fa_run, family):
    config, template, options = TEXT[family]
    save_tokenizer(template, **options)
    model = save_text_model("SequenceClassification", family, **config)
    tokenizer = transformers.AutoTokenizer.from_pretrained("m")
    texts = write_table()
    # RoBERTa and MPNet have 14 positions, of which they reserve two.
    context = 14 if "max_position_embeddings" in config else 12
    run = fa_run(*HF, *TABLE, *UNTRAINED, f"dataset.context={context}")
    given = [tokenizer(t, truncation=True, max_length=12, return_tensors="pt") for t in texts]
    tokens = [one.input_ids[0].tolist() for one in given]

    splits = batches_of(run)
    rows = [row[row != IGNORED].tolist() for inputs, _ in splits for row in inputs]
    assert sorted(rows) == sorted(tokens)
    shutil.rmtree("m")
    ours = loaded(run)
    for raw in (texts, "t.csv"):
        assert [row[row != IGNORED].tolist() for row in ours.encode(raw)] == tokens
    # Each text alone, so that ours must also be free of any effect of padding.
    logits = torch.cat([model(**one).logits for one in given])
    torch.testing.assert_close(ours(texts), logits, atol=1e-4, rtol=1e-4)
    inputs, labels = splits[2]
    held_out = [tokens.index(row[row != IGNORED].tolist()) for row in inputs]
    loss = torch.nn.functional.cross_entropy(logits[held_out], labels)
    assert run.result["test_loss"] == pytest.approx(loss.item(), rel=1e-4)


SQUARE = {"height": 32, "width": 32}
LARGER = {"height": 40, "width": 40}
SHORTEST = {"shortest_edge": 40}
PATCHES = LAYERS | {"image_size": 32, "patch_size": 8, "initializer_range": 0.3}
TEACHER = {"architectures": ["DeiTForImageClassificationWithTeacher"]}
STAGES = {"hidden_sizes": [8, 8], "depths": [1, 1]}
CLIP = {"vision_config": PATCHES, "text_config": LAYERS | {"vocab_size": 10}}
MOBILE = {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "num_attention_heads": 1}
EFFICIENT = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}
PYRAMID = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
PYRAMID |= {"image_size": 32, "num_labels": 2}  # its config has no names for them

# The model's config, its processor, and that one's settings.
VISION = {
    "vit": (PATCHES, "ViT", {"size": SQUARE}),
    "deit": (PATCHES | TEACHER, "DeiT", {"size": LARGER, "crop_size": SQUARE}),
    "beit": (PATCHES, "Beit", {"size": SQUARE, "crop_size": SQUARE}),  # it has a vocab_size
    "dinov2": (PATCHES, "Bit", {"size": SHORTEST, "crop_size": SQUARE}),
    "clip": (CLIP, "CLIP", {"size": SHORTEST, "crop_size": SQUARE}),
    "convnext": (STAGES | {"num_stages": 2}, "ConvNext", {"size": {"shortest_edge": 32}}),
    "resnet": (STAGES | {"embedding_size": 8}, "ConvNext", {"size": {"shortest_edge": 32}}),
    "mobilevit": (MOBILE, "MobileViT", {"size": SHORTEST, "crop_size": SQUARE}),
    "efficientnet": (EFFICIENT, "EfficientNet", {"size": SQUARE, "crop_size": LARGER}),
    "pvt": (PYRAMID, "Pvt", {"size": SQUARE}),
}
TIMM = {
    "timm/test_resnet": {"crop_pct": 0.8, "interpolation": "bilinear"},
    "timm/test_convnext": {"crop_pct": 0.9, "crop_mode": "squash"},
    "timm/test_efficientnet": {"crop_pct": 1.0, "crop_mode": "border"},
}
TORCHVISION = ["torchvision/squeezenet1_1", "torchvision/mobilenet_v3_small"]


def from_transformers(family):
    config, name, settings = VISION[family]
    model = save_model("ImageClassification", family, **config)
    processor = getattr(transformers, f"{name}ImageProcessor")(**settings)
    processor.save_pretrained("m")
    return (
        HF,
        ("0", "1"),
        lambda picture: processor(picture, return_tensors="pt").pixel_values[0],
        lambda pixels: model(pixels).logits,
    )


def from_timm(family):
    settings = TIMM[family] | {"input_size": (3, 32, 32), "mean": (0.1, 0.2, 0.3)}
    name = Path(family).name
    model = timm.create_model(name, num_classes=3, pretrained_cfg_overlay=settings).eval()
    labels = {"label_names": ["wren", "owl", "hen"]}
    timm.models._hub.save_for_hf(model, "m", labels, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    words = ("model=timm", "model.arch=m")
    return words, ("hen", "wren"), transform, lambda pixels: model(pixels)[:, [2, 0]]


def from_torchvision(family):
    name = Path(family).name
    weights = torchvision.models.get_model_weights(name).DEFAULT
    model = torchvision.models.get_model(name).eval()
    Path("m/hub/checkpoints").mkdir(parents=True)
    torch.save(model.state_dict(), Path("m/hub/checkpoints", Path(weights.url).name))
    words = ("model=torchvision", f"model.arch={name}", "model.pretrained=true")
    return words, ("goldfish", "tench"), weights.transforms(), lambda x: model(x)[:, [1, 0]]


@pytest.mark.parametrize(
    "family", cases([*VISION, *TIMM, *TORCHVISION], "dinov2", "timm/test_resnet")
)
def test_images(fa_run, family, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "m"))
    publish = {"timm": from_timm, "torchvision": from_torchvision, "": from_transformers}
    words, classes, transform, model = publish[family.rpartition("/")[0]](family)
    paths = write_photos(classes)
    pictures = [Image.open(path).copy() for path in paths]
    arrays = np.stack([picture.resize((24, 20)) for picture in pictures])
    np.savez("a.npz", x=arrays, y=np.resize(classes, len(arrays)))
    from_files = torch.stack([transform(picture) for picture in pictures])
    from_arrays = torch.stack([transform(Image.fromarray(array)) for array in arrays])

    runs = [
        (fa_run(*words, *FOLDER, *UNTRAINED), from_files),
        (fa_run(*words, "dataset=npz", "dataset.path=a.npz", *UNTRAINED), from_arrays),
    ]
    for run, expected in runs:
        inputs = torch.cat([inputs for inputs, _ in batches_of(run)])
        is_same = (inputs[:, None] == expected).flatten(2).all(2)
        assert is_same.sum(0).tolist() == [1] * len(expected)
    shutil.rmtree("m")
    for run, _ in runs:
        ours = loaded(run)
        for raw, expected in ((paths, from_files), (pictures, from_files), (arrays, from_arrays)):
            assert ours.encode(raw).equal(expected)
        torch.testing.assert_close(ours(paths), model(from_files), atol=1e-4, rtol=1e-4)
