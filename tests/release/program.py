"""A user's program that calls every Python name and argument that commit 8573b82 documented."""

import inspect
import warnings

import torch
from torch import nn
from torch.nn import functional as F

import fa_runner
from fa_runner import rules

MODES = "BP FA DFA sDFA DRTP noisyDFA uSF frSF brSF KP WM DKP F3 shallow".split()  # noqa: SIM905
CLASSES = "BP FA DFA SDFA DRTP NoisyDFA USF FRSF BRSF KP WM DKP F3 Shallow".split()  # noqa: SIM905
OPTIONS = {
    "he_normal": ("FA", {"distribution": "he_normal", "fan": "out", "gain": 2.0, "seed": 5}),
    "xavier": ("DFA", {"distribution": "xavier", "tap_position": "input"}),
    "uniform": ("DFA", {"distribution": "uniform", "taps": ["1", "4:input"]}),
    "callable": ("FA", {"distribution": nn.init.normal_}),
    "limits": ("DFA", {"feedback_bits": 3, "error_bits": 4, "sparsity": 0.3}),
    "noise": ("FA", {"noise_mean": 0.1, "noise_std": 0.2}),
    "fixed point": ("FA", {"bias_fraction_bits": 12}),
    "early": ("DRTP", {"center_targets": True, "update_in_forward": True}),
    "mirror": ("WM", {"mirror_rate": 0.1, "mirror_decay": 0.2, "mirror_samples": 7}),
    "delayed": ("F3", {"loss": "bce"}),
    "mixed": ("FA", {"layers": {"0": rules.DRTP(gain=3), "2": "BP"}, "backprop": ["4"]}),
    "inner": ("DFA", {"taps": ["3"], "inner": "uSF", "output": "4"}),
}
KFAC_OPTIONS = {
    "defaults": {},
    "exact": {"fisher": "exact", "factors": "forward", "step_control": "none", "damping": 0.5},
    "empirical": {
        "fisher": "empirical",
        "factors": "backward",
        "step_control": "kl",
        "max_kl": 0.1,
    },
    "schedule": {"decay": 0.5, "factor_every": 2, "inverse_every": 2, "warm_start": 0, "seed": 3},
    "blocks": {"max_forward_block": 3, "max_backward_block": 2, "memory_limit_mb": 1},
    "parts": {"diagonal": ["0.*"], "from_activations": True, "loss": "mse"},
}


class Remembering(fa_runner.DirectRule):
    needs_targets = needs_indices = True

    def __init__(self, *, share=0.5, **options):
        super().__init__(**options)
        self.share, self.total = share, torch.zeros((), dtype=torch.float64)

    def source(self, error, batch: rules.Batch):
        if not batch.probing:
            self.total = self.total + batch.indices.sum()
        return error + batch.targets * self.share * batch.loss_scale / batch.size / self.total

    def scale(self, width):
        return 1 / width

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Drifting(fa_runner.LayerwiseRule):
    def prepare(self, matrix, weight, feedback):
        feedback.state["start"] = matrix.clone()

    def refresh(self, matrix, weight, feedback):
        noise = torch.rand(matrix.shape, generator=feedback.generator())
        matrix.copy_(feedback.state["start"] + noise * weight)


class Triangular(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel, self.shift = nn.Parameter(torch.ones(5, 5)), nn.Parameter(torch.ones(5))

    def forward(self, x):
        return x @ self.kernel.triu() + self.shift


class Keyed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.attention = nn.LSTM(4, 4), nn.MultiheadAttention(4, 2)
        self.gru, self.head = nn.GRU(4, 4), nn.Linear(4, 3)

    def forward(self, x, scale):
        h = self.lstm(x.expand(2, -1, -1) * scale)[0]
        return self.head(self.gru(self.attention(h, h, h)[0])[0][-1])


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 5), nn.Linear(5, 5), nn.Linear(5, 3)

    def forward(self, x):
        return self.c(self.b(self.a(x).tanh()).relu())


X, Y = torch.arange(24.0).view(6, 4).double().cos(), torch.arange(6) % 3


def filled(model):
    for index, parameter in enumerate(model.double().parameters()):
        values = (torch.arange(parameter.numel()).double().square() + index).sin() / 2
        parameter.data.copy_(values.view_as(parameter))
    return model


def network(*middle):
    layers = nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), *middle, nn.Linear(5, 3)
    return filled(nn.Sequential(*layers))


def digest(tensor):
    """One number that every entry and its place decide."""
    return float(
        tensor.detach().flatten().double() @ torch.arange(1, tensor.numel() + 1.0).double()
    )


def train(model, rule, kfac=None, call=None):
    optimizer = torch.optim.SGD([*model.parameters(), *rule.parameters()], 0.1, weight_decay=0.1)
    rule.loss_scale = 0.5
    for _ in range(3):
        optimizer.zero_grad()
        rule.set_targets(Y, indices=range(6))
        (F.cross_entropy(call() if call else model(X), Y) * rule.loss_scale).backward()
        if kfac:
            kfac.step()
            kfac.load_state_dict(kfac.state_dict())
        optimizer.step()
        rule.synchronize()
        rule.load_state_dict(rule.state_dict())
    return {
        "weights": [digest(parameter) for parameter in model.parameters()],
        "feedback": {name: digest(matrix) for name, matrix in rule.feedback.items()},
        "state": sorted(rule.state_dict()),
        "wiring": [[wire.layer, wire.kind, wire.signal] for wire in rule.wiring],
        "bias sums": {name: sums.tolist() for name, sums in rule.bias_sums.items()},
    }


def whole_life(mode, **options):
    model = network()
    rule = fa_runner.attach(model, mode, example=X, **options)
    values = train(model, rule) | {"printed": str(rule)}
    values["angles"] = fa_runner.alignment(rule, F.cross_entropy, X, Y, indices=range(6))
    with rule.paused():
        values["paused"] = digest(torch.autograd.grad(model(X).square().sum(), model[0].weight)[0])
    rule.remove()
    values["removed"] = digest(torch.autograd.grad(model(X).square().sum(), model[0].weight)[0])
    return values


def preconditioned(**options):
    model = network()
    rule = fa_runner.attach(model, "DFA", example=X)
    kfac = fa_runner.KFAC(rule, **options)
    values = train(model, rule, kfac) | {"structure": kfac.structure, "printed": str(kfac)}
    values["angles"] = fa_runner.alignment(rule, F.cross_entropy, X, Y, preconditioner=kfac)
    kfac.remove()
    return values


def own_models():
    fa_runner.register_layer(
        Triangular,
        lambda module, x, w: x @ w.triu(),
        weight="kernel",
        bias="shift",
        channel_axis=-1,
    )
    model = network(Triangular())
    values = {"registered": train(model, fa_runner.attach(model, "FA", example=X))}
    model = filled(Functional())
    values["functional"] = train(model, fa_runner.attach(model, "DFA", example=X))
    for name, example in (("tuple", (X, 2)), ("dict", {"x": X, "scale": 2})):
        keyed = filled(Keyed())
        rule = fa_runner.attach(keyed, "FA", example=example, backprop=["gru"])
        trained = train(keyed, rule, call=lambda keyed=keyed: keyed(X, 2))
        values[name] = {key: trained[key] for key in ("weights", "feedback", "state")}
    return values


def run():
    assert issubclass(fa_runner.SetupError, ValueError)
    assert list(inspect.signature(fa_runner.load_model).parameters)[0] == "run_folder"  # noqa: RUF015
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {
            **{mode: whole_life(mode.lower()) for mode in MODES},
            **{f"class {name}": whole_life(getattr(rules, name))["weights"] for name in CLASSES},
            **{name: whole_life(mode, **options) for name, (mode, options) in OPTIONS.items()},
            **{f"K-FAC {name}": preconditioned(**given) for name, given in KFAC_OPTIONS.items()},
            "instance": whole_life(rules.DRTP(gain=3)),
            "own direct rule": whole_life(Remembering, share=0.25),
            "own layerwise rule": whole_life(Drifting),
            **own_models(),
        }
