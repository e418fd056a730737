"""The commands whose folders commit b74b44a wrote, and the script that wrote them.

It ran as `python -m release.released_b74b44a` in tests/, with that commit installed.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch
from release import released, released_c5607d0
from release.released_c5607d0 import HERE, SHARED, AsTyped, probe

import fa_runner
from fa_runner.cli.run import main

STORED = HERE / "stored_b74b44a"
_MLP = "model.hidden=[10,10] batch_size=400"
_CNN = "model=cnn model.channels=[2] model.hidden=[4] batch_size=400"
_TABLE = "dataset=csv dataset.path=table.csv dataset.target=kind model.hidden=[5,4]"
_REVIEWS = "dataset=csv dataset.path=reviews.csv dataset.text_column=text dataset.target=label"
_PLAYS = "dataset=text dataset.path=plays.txt dataset.context=6"
_PHOTOS = "dataset=folder dataset.path=images batch_size=8"
COMMANDS = {
    "bp": f"mode=BP {_MLP}",
    "pc": f"mode=PC {_CNN}",
    "ep": f"mode=EP {_MLP}",
    "dtp": f"mode=DTP {_TABLE}",
    "ff": "mode=FF model.hidden=[6,5,4] batch_size=400",
    "cwcomp": f"mode=CwComp {_MLP}",
    "softhebb": f"mode=SoftHebb {_MLP} epochs=3",
    "np": f"mode=NP {_TABLE} model.dropout=0.1",
    "mezo": f"mode=MeZO {_TABLE}",
    "dkp": f"mode=DKP optimizer=sgd {_TABLE}",
    "limits": f"mode=DRTP {_CNN} mode.weight_bits=4 mode.weight_noise=0.01",
    "kfac": f"mode=DFA {_TABLE} preconditioner=kfac",
    "deep": "mode=BP model.width=4 model.depth=12 batch_size=400",
    "text": "mode=local dataset=text dataset.path=letters.txt dataset.context=6 model.width=4",
    "stack": f"-m mode=FA {_TABLE} seed=0,1 stack=2",
    "search": f"-m mode=DFA {_TABLE} lr=tag(log,interval(1e-3,1e-1)) search.trials=2",
    "tuned_encoder": f"mode=DFA model=hf model.arch=bert {_REVIEWS}",
    "tuned_head": f"mode=shallow model=hf model.arch=bert {_REVIEWS}",
    "tuned_decoder": f"mode=MeZO model=hf model.arch=gpt2 {_PLAYS}",
    "tuned_vision": f"mode=BP model=hf model.arch=vit {_PHOTOS}",
}
WORDS = ["the", "soup", "tea", "was", "is", "very", "rather", "today", "nice", "bad"]


def write_data(folder):
    """By arithmetic, so that no library's random stream decides a fingerprint."""
    released.write_data(folder)
    released_c5607d0.write_data(folder)
    words = [WORDS[number**3 % 1009 % 10] for number in range(1200)]
    (folder / "plays.txt").write_bytes(" ".join(words).encode())
    rows = (f"{' '.join(words[at : at + 4 + at % 3])},{'ab'[at % 2]}" for at in range(0, 1190, 7))
    (folder / "reviews.csv").write_bytes("\n".join(["text,label", *rows, ""]).encode())
    shutil.copytree(STORED / "models", folder, dirs_exist_ok=True)


def write_models(folder):
    """Tiny ones with random weights. They are stored too, since a run's name covers their bytes."""
    import tokenizers
    import transformers

    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(vocabulary), "max_position_embeddings": 16}
    torch.manual_seed(0)
    bert = transformers.BertConfig(**sizes, **tokens, intermediate_size=4)
    gpt2 = transformers.GPT2Config(**sizes, **tokens, bos_token_id=1, eos_token_id=1)
    vit = transformers.ViTConfig(**sizes, intermediate_size=4, image_size=4, patch_size=2)
    parts = {
        "bert": (transformers.BertModel(bert), tokenizer),
        "gpt2": (transformers.GPT2LMHeadModel(gpt2), tokenizer),
        "vit": (transformers.ViTModel(vit), transformers.ViTImageProcessor(size=4)),
    }
    for name, (model, preparing) in parts.items():
        model.save_pretrained(folder / name)
        preparing.save_pretrained(folder / name)


def with_relative_paths():
    return mock.patch("fa_runner.config.resolve.Path", AsTyped)


def stopping():
    """Interrupts the command once it has saved the first step of a second epoch."""
    from fa_runner.jobs.job import Job

    save = Job.save

    def stop(job, loop, state):
        save(job, loop, state)
        if loop.progress.step == len(loop.batches.sizes) + 1:
            raise KeyboardInterrupt

    return mock.patch.object(Job, "save", stop)


def write_folders():
    outputs = {}
    for name, command in COMMANDS.items():
        assert main([*SHARED, *command.split(), f"output_dir=finished/{name}"]) == 0
        with stopping():
            assert main([*SHARED, *command.split(), f"output_dir=interrupted/{name}"]) == 130
        for kept in (*Path().glob(f"*/{name}/runs"), *Path().glob(f"*/{name}/searches")):
            shutil.copytree(kept, STORED / kept, ignore=shutil.ignore_patterns(".*"))
        for folder in Path("finished", name, "runs").iterdir():
            output = fa_runner.load_model(folder)(probe(torch.load(folder / "checkpoint.pt")))
            outputs[folder.name] = getattr(output, "logits", output)[0].tolist()
    return outputs


def write_predictions():
    """What each fine-tuned model makes of raw data."""
    found = {}
    for name, raw in RAW.items():
        model = fa_runner.load_model(Path("finished", name), raw=True)
        found[name] = model(raw).flatten().tolist()
    return found


RAW = {
    "tuned_encoder": ["the tea was nice", "the soup is rather very bad today"],
    "tuned_decoder": "the tea was",
    "tuned_vision": ["images/a/0.bmp", "images/b/1.bmp"],
}

if __name__ == "__main__":
    write_models(STORED / "models")
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        with_relative_paths(),
        mock.patch("fa_runner.jobs.job._SAVING_SHARE", 1e9),
    ):
        write_data(Path())
        values = write_folders() | write_predictions()
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in values.items()]
    (STORED / "outputs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
