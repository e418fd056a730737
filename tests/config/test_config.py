"""Composing configs, and refusing bad ones before anything runs."""

import codecs
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import USER_CONF

import fa_runner
from fa_runner.files import CONF
from fa_runner.store.format import run_name


def choosing(preset):
    needed = dict.fromkeys(("best_text", "deep_text"), ("dataset.path=plays.txt",))
    return [f"experiment={preset}", *needed.get(preset, [])]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mode=DRPT", "Did you mean 'DRTP'"),
        ("epoch=3", "Did you mean 'epochs'"),
        ("+epoch=3", "Did you mean 'epochs'"),
        ("alignment.evry=3", "Did you mean 'alignment.every'"),
        ("model.hiden=[3]", "Did you mean 'hidden'"),
        ("+model.hiden=[3]", "Did you mean 'hidden'"),
        ("model.activation=rleu", "Did you mean 'relu'"),
        ("mode.center_targets=true", "mode=DFA has no option"),
        ("wandb={foo:1}", "Key 'foo' is not in"),
        ("lr=abc", "lr must be a number above 0, not 'abc'"),
        ("lr=nan", "lr must be"),
        ("lr=", "lr must be"),
        ("~lr", "lr has no value"),
        ("-m lr=0.1,abc", "lr must be"),
        ("batch_size=-4", "batch_size must be a whole number"),
        ("model.hidden=[10,-1]", "model.hidden must be a list"),
        ("model.hidden=10", "model.hidden must be a list"),
        ("model.hidden=[10", "Cannot read"),
        ("val_fraction=1", "val_fraction must be"),
        ("val_fraction=0.9999", "leaves none"),
        ("mode=BP,FA", "Add -m"),
        ("DFA", "key=value"),
        ("-m dataset.name=cars", "has no option 'name'"),
        ("+mode.name=BP", "only relabel DFA"),
        ("+optimizer.lr=1", "Did you mean 'lr'"),
        ("~dataset.standardize", "has no value"),
        ("tune=[val_fraction]", "measured on"),
        ("dataset=synth_regression loss=bce", "from 0 to 1"),
        ("dataset=custom dataset._target_=os.getcwd", "must be (input, target)"),
        ("device=gpu", "device must be"),
        ("tune=[rate]", "Cannot tune 'rate'"),
        ("dataset=npz", "dataset.path needs a value"),
        ("model=custom", "model._target_ needs a value"),
        ("model=custom model._target_=nowhere.Net", "Cannot import"),
        ("-m model=topology model.spec=FC_9_FC_10,FC_9_FC_7", "End it in FC_10"),
        ("model=topology model.spec=FC_9_CONV_3", "Cannot read model.spec"),
        ("model=topology model.spec=CONV_4_9_1_0_FC_10", "shrinks its 8×8 input"),
        ("model=cnn dataset=synth_regression", "needs images"),
        ("dataset=synth_regression loss=ce", "Use loss=mse"),
        ("dataset=synth_regression dataset.flip=true", "need images"),
        ("model=cnn batch_size=1", "batch normalisation"),
        ("model=torchvision model.arch=resnet19", "Did you mean 'resnet18'"),
        ("model.hidden=[1000000,1000000]", "limits.parameters"),
        ("-m seed=range(1000000000)", "limits.jobs"),
        ("-m seed=range(0)", "no values"),
        ("mode.taps=[act9]", "Tap 'act9'"),
        ("preconditioner=kfac preconditioner.fisher=true", "Unknown fisher"),
        ("wandb.mode=online", "wandb login"),
        ("cuda_graphs=true", "compile=true"),
        ("--config-dir nowhere", "not a folder"),
    ],
)
def test_a_bad_command_is_refused_in_a_line_or_two(fa_run, tmp_path, arguments, message):
    assert message in fa_run.error(*arguments.split())
    assert not list(tmp_path.glob("out*"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu(fa_run):
    assert "no CUDA GPU" in fa_run.error("device=cuda")


def test_an_output_dir_that_is_a_file(fa_run, tmp_path):
    (tmp_path / "taken").touch()
    assert "taken" in fa_run.error(into=tmp_path / "taken")


@pytest.mark.parametrize(
    ("argument", "status", "text"),
    [("--help", 0, "noisyDFA"), ("--version", 0, fa_runner.__version__), ("lr=abc", 2, "lr must")],
)
def test_help_and_typing_errors_need_no_torch(argument, status, text):
    code = (
        f"import sys; from fa_runner.cli.run import main; status = main([{argument!r}]); "
        "assert 'torch' not in sys.modules; sys.exit(status)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == status
    assert text in done.stdout + done.stderr


def test_a_dry_run_lists_the_jobs_and_writes_nothing(fa_run):
    outcome = fa_run("-m", "mode=BP,DFA", "seed=0,1", "dry_run=true")
    lines = outcome.out.splitlines()
    assert [line.split()[1:] for line in lines[:4]] == [
        [f"mode={mode}", f"seed={seed}"] for mode in ("BP", "DFA") for seed in (0, 1)
    ]
    assert (outcome.status, outcome.folder.exists()) == (0, False)


def test_a_preset_is_one_run_alone_and_its_sweep_with_m(configs):
    assert len(configs("experiment=drtp_mnist")) == 1
    swept = {
        c["mode"]["name"]: (c["lr"], c["mode"]["gain"])
        for c in configs("-m", "experiment=drtp_mnist")
    }
    assert swept == {
        **{"BP": (1.5e-4, 1), "FA": (5e-4, 1), "DFA": (1.5e-4, 600)},
        **{"sDFA": (5e-4, 60), "DRTP": (1.5e-4, 60), "shallow": (1.5e-2, 1)},
    }


@pytest.mark.zoo
def test_the_command_line_wins_over_presets_and_per_mode_defaults(configs):
    typed = ("mode=drtp", "lr=0.3", "mode.gain=2", "model=lenet", "optimizer=nag", "batch_size=7")
    for preset in (CONF / "experiment").glob("*.yaml"):
        if preset.stem == "depth":  # which it sweeps, and LeNet has none
            continue
        for config in configs("-m", *choosing(preset.stem), *typed):
            chosen = [config[group]["name"] for group in ("mode", "model", "optimizer")]
            assert chosen == ["DRTP", "lenet", "nag"], preset
            assert (config["lr"], config["mode"]["gain"], config["batch_size"]) == (0.3, 2, 7)
            assert set(config["model"]) - {"name", "_target_"} <= set(
                inspect.signature(fa_runner.models.lenet).parameters
            )
    (config,) = configs("dataset=cifar10", "mode=DRTP", "lr=0.3")
    assert (config["lr"], config["model"]["name"]) == (0.3, "cnn")


@pytest.mark.parametrize(
    ("words", "rates"),
    [
        ("model=timm model.arch=resnet18.a1_in1k mode=BP", (1e-5, 5e-3)),
        ("model=timm model.arch=resnet18.a1_in1k mode=BP model.lora=4", (1e-3, 5e-3)),
        ("model=hf model.arch=facebook/dinov2-small", (1e-8, 5e-3)),
        ("experiment=sst2 mode=BP", (1e-3, None)),
        ("experiment=sst2 mode=local", (1e-6, 1e-3)),
        ("model=hf model.arch=microsoft/resnet-50 mode=shallow", (5e-3, None)),
        ("model=hf model.arch=any dataset=csv dataset.path=t dataset.target=y", (1e-7, 1e-3)),
    ],
)
def test_the_rates_for_fine_tuning_suit_the_data_whatever_the_models_name(configs, words, rates):
    (config,) = configs(*words.split())
    assert (config["lr"], config.get("output_lr")) == rates
    assert (config["batch_size"], config["lr_source"]) == (16, "borrowed")


@pytest.mark.parametrize(("model_type", "rate"), [("gpt2", 6e-2), ("roberta", 3e-4)])
def test_mezos_rate_for_adapters_follows_the_kind_of_model(configs, tmp_path, model_type, rate):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    (config,) = configs("experiment=sst2", f"model.arch={tmp_path}")
    assert config["lr"] == rate


@pytest.mark.parametrize(
    "data", ["dataset=npz dataset.path=a.npz", "dataset=custom dataset._target_=mine.load"]
)
def test_where_the_data_may_be_tokens_or_images_the_rates_suit_the_model(configs, data, tmp_path):
    command = ("-m", "model=hf", f"model.arch={tmp_path}", *data.split(), "mode=BP,shallow")
    expected = {"gpt2": [(5e-5, 1e-3), (1e-3, None)], "vit": [(1e-5, 5e-3), (5e-3, None)]}
    for family, rates in expected.items():
        (tmp_path / "config.json").write_text(f'{{"model_type": "{family}"}}')
        assert [(it["lr"], it.get("output_lr")) for it in configs(*command)] == rates


def test_the_yaml_and_python_defaults_agree(configs):
    (config,) = configs("preconditioner=kfac", "model=cnn")
    for group, target in (("preconditioner", fa_runner.KFAC), ("mode", fa_runner.DirectRule)):
        for name, parameter in inspect.signature(target).parameters.items():
            if name in config[group] and name not in ("diagonal", "from_activations", "error_at"):
                assert config[group][name] == parameter.default, name


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: f"# café\n\n{text}".encode(),
        lambda text: text.partition("\n")[2].encode(),
    ],
)
def test_a_users_yaml_as_editors_save_it(configs, tmp_path, save):
    (tmp_path / "experiment").mkdir()
    text = Path(USER_CONF, "experiment", "small.yaml").read_text()
    (tmp_path / "experiment" / "small.yaml").write_bytes(save(text))
    (config,) = configs("--config-dir", str(tmp_path), "experiment=small")
    assert (config["lr"], config["model"]["hidden"], config["mode"]["name"]) == (
        2e-3,
        [12, 7],
        "FA",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\n\tepochs: 2\n", "bad.yaml, line 2"),
        ("epochz: 2\n", "Did you mean 'epochs'"),
        ("mode: FA\n", "override /mode"),
        ("", "is empty"),
        ("lr: 1\nlr: 2\n", "duplicate key"),
        ("defaults:\n  - override /mode: FAA\n", "Did you mean 'FA'"),
        ("lr: ${nothing}\n", "nothing"),
        ("model:\n  dropout:\xa00.1\n", "line 2 has a no-break space"),
        ("model.hidden: [2]\nmodel:\n  hidden: [3]\n", "model.hidden is given twice"),
        ("mode: FA\nmode.gain: 2\n", "override /mode"),
        ("alignment.evry: 2\n", "Did you mean 'alignment.every'"),
    ],
)
def test_a_broken_yaml_is_explained(fa_run, tmp_path, text, message):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "bad.yaml").write_text(text, encoding="utf-8")
    assert message in fa_run.error("--config-dir", str(tmp_path), "experiment=bad")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-32"])
def test_a_yaml_in_another_encoding_is_refused(fa_run, tmp_path, encoding):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "bad.yaml").write_text("# café\nlr: 0.1\n", encoding=encoding)
    message = fa_run.error("--config-dir", str(tmp_path), "experiment=bad")
    assert "bad.yaml is not plain text in UTF-8" in message


def test_dotted_keys_in_a_file_mean_what_they_do_on_the_command_line(configs, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "dotted.yml").write_text(
        "model.hidden: [2]\nmodel:\n  dropout: 0.5\n  table: {a.b: 1}\nalignment.every: 7\n"
        "mode.layers.block.0: BP\nmode.layers: {head.1: FA}\n"
        "hydra.sweeper:\n  params:\n    mode.gain: 5,6\n"
    )
    first, second = configs("-m", "--config-dir", str(tmp_path), "experiment=dotted")
    assert first["model"].items() >= {"hidden": [2], "dropout": 0.5, "table": {"a.b": 1}}.items()
    assert first["mode"]["layers"] == {"block.0": "BP", "head.1": "FA"}
    assert (first["alignment"], second["mode"]["gain"]) == ({"every": 7, "samples": None}, 6)


def test_what_the_folder_name_depends_on(configs):
    def name(*arguments):
        data = {"fingerprint": "f", "split": "random"}
        facts = {"config": configs(*arguments)[0], "data": data, "code": {}, "revisions": {}}
        return run_name(facts)

    plain = name()
    assert (
        name("data_dir=/a", "device=cpu", "wandb.mode=disabled", "output_dir=b", "mode.gain=1")
        == plain
    )
    assert name("seed=3") == plain.replace("-s0-", "-s3-")
    assert len({plain, name("lr=0.1"), name("mode.gain=2"), name("epochs=1")}) == 4


@pytest.mark.parametrize("dataset", ["digits", "mnist", "fashion_mnist", "cifar10", "text", "csv"])
def test_no_default_of_the_network_or_the_data_depends_on_the_rule(configs, dataset):
    own = {"text": ["dataset.path=a"], "csv": ["dataset.path=a", "dataset.target=b"]}
    jobs = configs("-m", "mode=BP,DRTP,sDFA,F3,KP", f"dataset={dataset}", *own.get(dataset, ()))
    assert len({repr([job["model"], job["dataset"], job["epochs"]]) for job in jobs}) == 1


@pytest.mark.parametrize(
    ("command", "source"),
    [
        ("mode=DRTP seed=4 threads=1", "tuned"),
        ("mode=DRTP lr=0.01", "given"),
        ("mode=DRTP model.hidden=[9]", "borrowed"),
        ("mode=DRTP optimizer=sgd", "borrowed"),
        ("mode=WM", "borrowed"),
        ("dataset=fashion_mnist", "borrowed"),
        ("dataset=fashion_mnist model=small_mlp mode=MeZO", "tuned"),
        ("dataset=mnist model=small_mlp mode=KP", "tuned"),
        ("dataset=mnist model=small_mlp mode=BP optimizer=adamw", "borrowed"),
        ("experiment=drtp_mnist mode=FA", "published"),
        ("experiment=drtp_mnist mode=FA dataset=digits", "borrowed"),
        ("experiment=drtp_cifar10 mode=FA", "borrowed"),
    ],
)
def test_a_config_says_where_its_rate_comes_from(configs, command, source):
    assert configs(*command.split())[0]["lr_source"] == source


@pytest.mark.parametrize("preset", sorted(path.stem for path in (CONF / "experiment").iterdir()))
def test_a_preset_leaves_another_model_as_it_is(configs, preset):
    for model in ("model=vit", "model=lstm"):
        assert configs(*choosing(preset), model)[0]["model"] == configs(model)[0]["model"]


def test_a_preset_for_another_model_does_not_erase_an_option_of_the_same_name(configs):
    model = configs("experiment=kfac_mnist", "model=cnn")[0]["model"]
    assert model == configs("model=cnn")[0]["model"]


@pytest.mark.parametrize("plus", ["", "+", "++"])
def test_what_is_typed_beats_a_presets_sweep_with_any_prefix(configs, plus):
    typed = (f"{plus}seed=5", f"{plus}preconditioner.damping=7")
    (job,) = configs("-m", "experiment=tour", "mode=BP", "preconditioner=kfac", *typed)
    assert (job["seed"], job["preconditioner"]["damping"]) == (5, 7)


def test_an_option_goes_to_the_swept_choices_that_have_it(configs):
    jobs = configs(
        *("-m", "mode=DFA,DRTP", "mode.center_targets=true"),
        *("preconditioner=none,kfac", "preconditioner.damping=1,5"),
    )
    found = [(j["mode"].get("center_targets"), j["preconditioner"].get("damping")) for j in jobs]
    assert found == [(c, d) for c in (None, True) for d in (None, 1, 5)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-m mode=BP,DFA mode.center_targets=true", "has no option 'center_targets'"),
        ("-m mode=DFA,DRTP mode.centre_targets=true", "has no option 'centre_targets'"),
        ("-m experiment=drtp_mnist,drtp_mnist_fc2", "Add mode=BP,FA"),
        ("dataset=custom dataset._target_=user_code.blobs +dataset.name=b", "is not passed"),
    ],
)
def test_nothing_that_is_asked_for_is_dropped_silently(fa_run, arguments, message):
    assert message in fa_run.error(*arguments.split(), "--cfg")


def test_a_data_set_of_named_splits_needs_no_target_of_its_own(configs):
    (config,) = configs("dataset=custom", "dataset._target_=null", "+dataset.train._target_=x.y")
    assert config["dataset"]["_target_"] is None


def test_width_and_depth_take_the_place_of_hidden(fa_run, configs):
    (config,) = configs("model.depth=3")
    assert [config["model"][key] for key in ("hidden", "width", "depth")] == [None, 500, 3]
    assert fa_run("model.width=7").result["parameters"] == 65 * 7 + 8 * 7 + 8 * 10
    assert "Give only one" in fa_run.error("model.width=7", "model.hidden=[3]")
    assert "model.width must be" in fa_run.error("model=gru", "model.width=null")
