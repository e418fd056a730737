"""Lightning and Hugging Face against a plain loop over whole batches."""

import copy
import sys
from functools import partial

import pytest
import torch
from nets import assert_same, awake, batch, mlp
from torch.nn import functional as F

import fa_runner

pytestmark = pytest.mark.filterwarnings("ignore")
SGD = partial(torch.optim.SGD, lr=0.1)


def plain_loop(model, rule, loss_fn, batches, make=SGD):
    optimizer = make([*model.parameters(), *rule.parameters()])

    def closure():
        optimizer.zero_grad()
        return rule.backward(loss_fn, x, y)[1]

    for x, y in batches:  # noqa: B007
        optimizer.step(closure)
    return model.state_dict(), rule.state_dict()


def lightning_fit(
    model, rule, batches, *, resume=None, loss_fn=F.cross_entropy, make=SGD, **options
):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return loss_fn(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return make([*self.parameters(), *rule.parameters()])

    quiet = {f"enable_{part}": False for part in ("checkpointing", "progress_bar", "model_summary")}
    callbacks = [fa_runner.LightningCallback(rule)]
    trainer = lightning.Trainer(
        accelerator="cpu", logger=False, callbacks=callbacks, **quiet, **options
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(batches, batch_size=None), ckpt_path=resume)
    return trainer


@pytest.mark.parametrize("mode", ["DRTP", "DKP", "KP", "local"])
def test_lightning_accumulates_and_resumes(mode, tmp_path):
    model, (x, y) = mlp(), batch(size=8)
    twin, halves = copy.deepcopy(model), list(zip(x.chunk(2), y.chunk(2), strict=True))
    rule = awake(fa_runner.attach(twin, mode, example=x))
    expected = plain_loop(twin, rule, F.cross_entropy, [(x, y)] * 3)

    rule = awake(fa_runner.attach(model, mode, example=x))
    first = lightning_fit(model, rule, halves, accumulate_grad_batches=2, max_epochs=1)
    first.save_checkpoint(tmp_path / "saved.ckpt")
    rule = fa_runner.attach(model := mlp(), mode, example=x, seed=9)
    lightning_fit(
        model, rule, halves, resume=tmp_path / "saved.ckpt", accumulate_grad_batches=2, max_epochs=3
    )
    assert_same((model.state_dict(), rule.state_dict()), expected)


def test_lightning_with_a_grad_scaler():
    from lightning.pytorch.plugins import MixedPrecision

    model, (x, y) = mlp().float(), batch()
    twin, x, start = copy.deepcopy(model), x.float(), model[0].weight.detach().clone()
    plain_loop(twin, fa_runner.attach(twin, "DRTP", example=x), F.cross_entropy, [(x, y)])
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
    rule = fa_runner.attach(model, "DRTP", example=x)
    lightning_fit(model, rule, [(x, y)], plugins=[precision], max_epochs=1)
    assert (model[0].weight - twin[0].weight).norm() < 0.01 * (twin[0].weight - start).norm()


@pytest.mark.parametrize("mode", ["DRTP", "local"])
def test_lightning_serves_every_call_of_a_closure_with_the_modules_own_loss(mode):
    model, pair = mlp(), batch(size=8)
    loss_fn = torch.nn.CrossEntropyLoss(torch.arange(1.0, 5).double(), ignore_index=0)
    twin, make = copy.deepcopy(model), partial(torch.optim.LBFGS, lr=0.1, max_iter=3)
    rules = [awake(fa_runner.attach(net, mode, example=pair[0])) for net in (model, twin)]
    lightning_fit(model, rules[0], [pair], loss_fn=loss_fn, make=make, max_epochs=1)
    expected = plain_loop(twin, rules[1], loss_fn, [pair], make)
    assert_same((model.state_dict(), rules[0].state_dict()), expected, 1e-8)
    with pytest.raises(RuntimeError, match="no targets"):
        model.train()(pair[0])


def test_lightning_adds_its_accumulation_to_a_stated_scale():
    model, (x, y) = mlp(), batch(size=8)
    twin, halves = copy.deepcopy(model), list(zip(x.chunk(2), y.chunk(2), strict=True))
    rules = [fa_runner.attach(net, "DRTP", example=x) for net in (model, twin)]
    rules[0].loss_scale = 1
    options = {"accumulate_grad_batches": 2, "max_epochs": 1}
    lightning_fit(model, rules[0], halves, loss_fn=F.multi_margin_loss, **options)
    plain_loop(twin, rules[1], F.cross_entropy, [(x, y)])
    assert_same(model[0].weight, twin[0].weight)


@pytest.mark.parametrize(
    ("mode", "options", "cause"),
    [
        ("FDFA", {}, "more than one pass"),
        ("PEPITA", {}, "more than one pass"),
        ("DRTP", {"update_in_forward": True}, "were erased"),
    ],
)
def test_lightning_stops_before_an_update_that_its_step_cannot_give(mode, options, cause):
    model, (x, y) = mlp(), batch()
    start = copy.deepcopy(model.state_dict())
    rule = fa_runner.attach(model, mode, example=x, **options)
    with pytest.raises(RuntimeError, match=cause):
        lightning_fit(model, rule, [(x, y)], max_epochs=1)
    assert_same(model.state_dict(), start)


def weighted(output, labels, **_):
    weights = torch.linspace(1, 3, 11, dtype=output.logits.dtype)
    return F.cross_entropy(output.logits.mT, labels, weights)


@pytest.mark.parametrize(
    ("family", "own", "shifts"),
    [
        ("Bart", {}, False),
        ("Bart", {"compute_loss_func": weighted}, False),
        ("GPT2", {"label_smoothing_factor": 0.2}, True),
    ],
)
@pytest.mark.usefixtures("doubles_by_default")
def test_hugging_face_finds_the_targets_of_the_loss_that_it_has(family, own, shifts, tmp_path):
    import transformers

    base, x, labels, _ = hugging_face_case(causal=True)
    if family == "Bart":
        sizes = {"decoder_layers": 1, "decoder_attention_heads": 1, "decoder_ffn_dim": 8}
        config = transformers.BartConfig(
            vocab_size=11, d_model=8, dropout=0, use_cache=False, **sizes
        )
        base, labels = transformers.BartForCausalLM(config).double(), labels.roll(1, 0).abs() % 11
    models = [copy.deepcopy(base).train() for _ in range(2)]
    rules = [fa_runner.attach(model, "local", example=x, output="lm_head") for model in models]
    optimizer = SGD([*models[0].parameters(), *awake(rules[0]).parameters()])
    smoothing, function = own.get("label_smoothing_factor", 0), own.get("compute_loss_func")
    arguments = transformers.TrainingArguments(
        tmp_path,
        **{"max_steps": 1, "max_grad_norm": 0, "label_smoothing_factor": smoothing},
        **{"lr_scheduler_type": "constant", "use_cpu": True, "report_to": "none"},
        save_strategy="no",
    )
    trained = transformers.Trainer(
        models[0],
        arguments,
        train_dataset=[{k: v[i] for k, v in (x | {"labels": labels}).items()} for i in range(4)],
        optimizers=(optimizer, None),
        callbacks=[fa_runner.HuggingFaceCallback(rules[0])],
        compute_loss_func=function,
    ).train()

    def smoothed(output, y):
        loss = F.cross_entropy(output.logits.mT, y, label_smoothing=smoothing)
        # Some versions divide a smoothed loss by all 15 labels, of which 11 are predicted.
        by_all = smoothing and trained.training_loss == pytest.approx(loss.item() * 11 / 15, 1e-4)
        return loss * 11 / 15 if by_all else loss

    targets = F.pad(labels[:, 1:], (0, 1), value=-100) if shifts else labels
    expected = plain_loop(models[1], awake(rules[1]), function or smoothed, [(x, targets)])
    assert_same((models[0].state_dict(), rules[0].state_dict()), expected, 1e-6)


def hugging_face_case(causal):
    import transformers

    tokens = torch.randint(1, 11, (4, 5))
    mask = (torch.arange(5) < torch.tensor([5, 5, 2, 3])[:, None]).long()
    if causal:
        still = {f"{part}_pdrop": 0 for part in ("resid", "embd", "attn")}
        config = transformers.GPT2Config(
            vocab_size=11, n_embd=8, n_layer=2, n_head=2, tie_word_embeddings=False, **still
        )
        model, labels = transformers.GPT2LMHeadModel(config), tokens.where(mask > 0, -100)
        targets = F.pad(labels[:, 1:], (0, 1), value=-100)
    else:
        still = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0)
        config = transformers.DistilBertConfig(
            vocab_size=11, dim=8, hidden_dim=8, n_layers=1, n_heads=2, **still
        )
        model = transformers.DistilBertForSequenceClassification(config)
        labels = targets = torch.tensor([0, 1, 1, 0])
    return model.double(), {"input_ids": tokens, "attention_mask": mask}, labels, targets


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.usefixtures("doubles_by_default")
def test_hugging_face_accumulates_and_resumes(causal, tmp_path):
    import transformers

    base, x, labels, targets = hugging_face_case(causal)
    rows = [{k: v[i] for k, v in (x | {"labels": labels}).items()} for i in range(4)]

    def attached(seed=0):
        model, output = copy.deepcopy(base), "lm_head" if causal else "classifier"
        return model, fa_runner.attach(model, "DRTP", example=x, output=output, seed=seed)

    def fit(steps, seed=0, **options):
        model, rule = attached(seed)
        arguments = transformers.TrainingArguments(
            tmp_path,
            **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
            **{"max_steps": steps, "save_steps": 1, "max_grad_norm": 0},
            **{"lr_scheduler_type": "constant", "use_cpu": True, "report_to": "none"},
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=rows,
            optimizers=(torch.optim.SGD(model.parameters(), 0.1), None),
            callbacks=[fa_runner.HuggingFaceCallback(rule)],
        )
        trainer.train(**options)
        return model.state_dict(), rule.state_dict()

    def loss_fn(output, y):
        return F.cross_entropy(output.logits.flatten(0, -2), y.flatten())

    def changes(weights):
        return {name: weights[name] - start for name, start in base.state_dict().items()}

    (weights, feedback), plain = fit(1), plain_loop(*attached(), loss_fn, [(x, targets)])[0]
    # Trainer may count labels that a causal model does not predict, or leave the division by two
    # batches to a model that does not do it. Either way the hidden layers must follow the head.
    head = "lm_head.weight" if causal else "classifier.weight"
    factor = changes(weights)[head].norm() / changes(plain)[head].norm()
    assert float(factor) in [pytest.approx(n, rel=1e-4) for n in (1, 11 / 15 if causal else 2)]
    assert_same(changes(weights), {k: factor * v for k, v in changes(plain).items()}, 1e-5)
    assert_same(fit(2, seed=9, resume_from_checkpoint=True)[1], feedback, 0)
    (tmp_path / "checkpoint-2" / "rule.pt").unlink()
    with pytest.raises(fa_runner.SetupError, match="resume_from"):
        fit(3, resume_from_checkpoint=True)


@pytest.mark.parametrize(
    ("name", "module", "library"),
    [
        ("LightningCallback", "lightning", "lightning.pytorch"),
        ("HuggingFaceCallback", "hugging_face", "transformers"),
    ],
)
def test_a_missing_library_is_named(monkeypatch, name, module, library):
    monkeypatch.delitem(sys.modules, f"fa_runner.callbacks.{module}", raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=f"the extra `{library.partition('.')[0]}`"):
        getattr(fa_runner, name)


def fit_by_hand(model, rule, pair, precision):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model
            self.automatic_optimization = False

        def training_step(self, batch):
            rule.backward(F.cross_entropy, *batch)
            self.optimizers().step()

        def configure_optimizers(self):
            return SGD(self.parameters())

    callbacks = [fa_runner.LightningCallback(rule)]
    trainer = lightning.Trainer(
        accelerator="cpu", barebones=True, max_epochs=1, precision=precision, callbacks=callbacks
    )
    trainer.fit(Module(), torch.utils.data.DataLoader([pair], batch_size=None))


def test_lightning_gives_small_differences_float32_or_refuses():
    model = mlp().float()
    twin = copy.deepcopy(model)
    x, y = batch()
    pair = x.float(), y
    plain_loop(twin, fa_runner.attach(twin, "MeZO", example=pair[0]), F.cross_entropy, [pair])
    rule = fa_runner.attach(model, "MeZO", example=pair[0])
    fit_by_hand(model, rule, pair, "bf16-mixed")
    assert_same(model.state_dict(), twin.state_dict(), 0)
    with pytest.raises(fa_runner.SetupError, match="MeZO needs float32"):
        fit_by_hand(model, rule, pair, "bf16-true")


class Exact(fa_runner.rules.DFA):
    needs_float32 = True


def test_hugging_face_gives_small_differences_float32_or_refuses(tmp_path):
    import transformers

    base, x, labels, _ = hugging_face_case(causal=False)
    rows = [{k: v[i] for k, v in (x | {"labels": labels}).items()} for i in range(4)]

    def fit(bf16, dtype=torch.float32):
        model = copy.deepcopy(base).float()
        rule = fa_runner.attach(model, Exact, example=x, output="classifier")
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=1, bf16=bf16, use_cpu=True, report_to="none", save_strategy="no"
        )
        callbacks = [fa_runner.HuggingFaceCallback(rule)]
        transformers.Trainer(
            model.to(dtype), arguments, train_dataset=rows, callbacks=callbacks
        ).train()
        return model.state_dict()

    assert_same(fit(bf16=True), fit(bf16=False), 0)
    with pytest.raises(fa_runner.SetupError, match="Exact needs float32"):
        fit(bf16=False, dtype=torch.bfloat16)
