"""AugLocal's heads: what they copy, what they send, and what they hold."""

import copy

import pytest
import torch
import transformers
from nets import assert_same, batch, convnet, gradients, in_zoo
from torch import nn
from torch.nn import functional as F

import fa_runner
from fa_runner import models

pytestmark = pytest.mark.usefixtures("doubles_by_default")

EXACT = {"head_depth": 99, "head_init": "model"}
SMALL = {
    "vocab_size": 20,
    "hidden_size": 8,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 12,
}


def loss_of(output, y):
    return F.cross_entropy(getattr(output, "logits", output).flatten(0, -2), y.flatten())


def error_of(logits, y):
    return (logits.softmax(-1) - F.one_hot(y, logits.shape[-1])) / y.numel()


def trained(model, rule, x, y):
    model.zero_grad()
    rule.backward(loss_of, x, y)
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def copied(head):
    return list(dict.fromkeys(name.rpartition(".")[0] for name, _ in head.named_parameters()))


def language_model(vocabulary=20):
    return models.transformer(
        (6,), vocabulary, vocabulary=vocabulary, per_position=True, width=8, depth=2, norm="pre"
    )


@pytest.mark.parametrize("early", [False, True])
def test_a_dense_net_follows_the_formula(early):
    model, (x, y) = models.mlp((6,), 4, hidden=[8] * 4, activation="tanh"), batch()
    rule = fa_runner.attach(model, "AugLocal", example=x[:3], update_in_forward=early)
    actual = trained(model, rule, x, y)
    inputs = x
    for depth, later in {1: "fc3", 2: "fc4", 3: "fc4"}.items():
        head = rule.modules[f"act{depth}"]
        assert copied(head) == [later, "fc5"]
        middle = head.get_submodule(later)
        with torch.no_grad():
            h = model.get_submodule(f"fc{depth}")(inputs).tanh()
            u = (h @ middle.weight.T + middle.bias).tanh()
            e = error_of(u @ head.fc5.weight.T + head.fc5.bias, y)
            in_head = e @ head.fc5.weight * (1 - u**2)
            delta = in_head @ middle.weight * (1 - h**2)
        assert_same(actual[f"fc{depth}.weight"], delta.T @ inputs)
        assert_same((middle.weight.grad, head.fc5.weight.grad), (in_head.T @ h, e.T @ u))
        inputs = h


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_conv_net_follows_the_formula(layout):
    model, (x, y) = convnet().to(memory_format=layout), batch(2, 8, 8)
    rule = fa_runner.attach(model, "AugLocal", example=x, head_depth=0)
    actual = gradients(model, rule, x, y)
    conv, last = (rule.modules["1"].get_submodule(name) for name in ("3", "7"))
    with torch.no_grad():
        h = model[0](x).tanh()
        p1, where1 = F.max_pool2d(h, 2, return_indices=True)
        u = F.conv2d(p1, conv.weight, conv.bias, padding=1).tanh()
        p2, where2 = F.max_pool2d(u, 2, return_indices=True)
        e = error_of(p2.flatten(1) @ last.weight.T + last.bias, y)
        in_head = F.max_unpool2d((e @ last.weight).view(p2.shape), where2, 2) * (1 - u**2)
        sent = F.conv_transpose2d(in_head, conv.weight, padding=1)
        delta = F.max_unpool2d(sent, where1, 2) * (1 - h**2)
    products = torch.einsum("nop,nip->oi", delta.flatten(2), F.unfold(x, 3, padding=1))
    assert_same(actual["0.weight"].flatten(1), products)


def test_a_shared_readout_follows_the_formula():
    model, (x, y) = models.mlp((6,), 4, hidden=[8, 7, 7], activation="tanh"), batch()
    rule = fa_runner.attach(model, "AugLocal", example=x, head_depth=0, shared_readout=True)
    readout = rule.modules["act2"].shared_readout
    assert readout.scale == 1
    readout.scale.data.fill_(0.7)
    model.fc4.weight.data.normal_()  # the head has to read the present matrix
    actual = trained(model, rule, x, y)
    with torch.no_grad():
        below, h, matrix = model[:2](x), model[:4](x), model.fc4.weight
        e = error_of(0.7 * h @ matrix.T + readout.bias, y)
        assert_same(actual["fc2.weight"], (0.7 * e @ matrix * (1 - h**2)).T @ below)
        assert_same((readout.scale.grad, readout.bias.grad), ((e * (h @ matrix.T)).sum(), e.sum(0)))
        assert_same(actual["fc4.weight"], error_of(model(x), y).T @ model[:6](x))


class WithFunctions(nn.Module):
    """No block of it is a module. One weight is applied by hand, and it reads a second input."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        self.matrix = nn.Parameter(torch.randn(6, 6) / 3)
        self.register_buffer("shift", torch.randn(6))
        self.out = nn.Linear(6, 4)

    def forward(self, x, gate):
        factor = torch.ones(len(x), 6)
        factor[:, :3] = gate
        for layer in self.layers:
            x = F.gelu(layer(x * factor))
        return self.out(torch.tanh((x + self.shift) @ self.matrix))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 6).requires_grad_(False)
        self.blocks = nn.Sequential(*(nn.Linear(6, 6) for _ in range(3)))

    def forward(self, tokens):
        return self.blocks(self.embed(tokens)) @ self.embed.weight.T


def text(length, padded, labels=None):
    tokens = torch.randint(3, 20, (3, length))
    mask = torch.ones_like(tokens)
    mask[1, length - padded :] = 0
    return {"input_ids": tokens, "attention_mask": mask}, tokens if labels is None else labels


def texts(labels=None):
    """transformers drops a mask that is all ones, so the model takes two ways for one shape."""
    return [text(length, padded, labels) for length, padded in [(5, 0), (5, 2), (5, 1), (7, 3)]]


def bert():
    quiet = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return transformers.BertForSequenceClassification(transformers.BertConfig(**SMALL, **quiet))


NETWORKS = {
    "resmlp": lambda: (models.resmlp((6,), 4, depth=5), [batch(), batch(size=2)], None),
    "resnet": lambda: (
        models.resnet((2, 8, 8), 4, depth=14, width=2),
        [batch(2, 8, 8), batch(2, 12, 12)],
        None,
    ),
    "vit": lambda: (models.vit((2, 8, 8), 4, width=8, depth=2), [batch(2, 8, 8)], None),
    "transformer": lambda: (language_model(), [torch.randint(20, (2, 3, n)) for n in (6, 4)], None),
    "tied": lambda: (Tied(), [torch.randint(20, (2, 3, 5))], None),
    "functions": lambda: (
        WithFunctions(),
        [((x, torch.randn(5, 3)), y) for x, y in (batch(), batch())],
        None,
    ),
    "llama": lambda: (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)),
        texts(),
        "lm_head",
    ),
    "bert": lambda: (bert(), texts(torch.tensor([0, 1, 1])), "classifier"),
}


@pytest.mark.parametrize("early", [True, *in_zoo(False)])
@pytest.mark.parametrize("network", NETWORKS)
def test_with_exact_copies_of_all_later_blocks_it_is_backprop(network, early):
    model, batches, output = NETWORKS[network]()
    plain = copy.deepcopy(model)
    options = {"output": output, "update_in_forward": early, **EXACT}
    loss = {"head_loss": loss_of} if output else {}
    rule = fa_runner.attach(model, "AugLocal", example=batches[0][0], **options, **loss)
    for x, y in batches:
        assert_same(trained(model, rule, x, y), gradients(plain, None, x, y, loss_of), 1e-6)
    assert_same(model.state_dict(), plain.state_dict(), 1e-12)


def test_two_passes_before_one_backward_pass_keep_their_own_side_inputs():
    model = WithFunctions()
    plain = copy.deepcopy(model)
    batches = [((x, torch.randn(len(x), 3)), y) for x, y in (batch(), batch(), batch(size=2))]
    rule = fa_runner.attach(model, "AugLocal", example=batches[0][0], **EXACT)
    for net in (plain, model):
        losses = []
        for x, y in batches:
            rule.set_targets(y)
            losses.append(F.cross_entropy(net(*x), y))
        sum(losses).backward()
    assert_same(*([p.grad for p in net.parameters()] for net in (model, plain)))


class Changing(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.layers = nn.ModuleList(wrap(nn.Linear(6, 6)) for _ in range(3))
        self.drop = nn.Dropout(0.5)
        self.out = nn.Linear(6, 4)
        self.temperature = 1.0
        self.gate = torch.ones(6)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        for layer in self.layers:
            x = (layer(x).float().double() * self.gate / self.temperature).tanh()
        return self.out(self.drop(x))


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.utils.weight_norm])
def test_heads_follow_a_model_whose_attributes_change(wrap):
    model, (x, y) = Changing(wrap), batch()
    rule = fa_runner.attach(model, "AugLocal", example=x, **EXACT)
    calls = model.calls
    trained(model, rule, x, y)
    assert model.calls == calls + 1
    changes = [(model.drop, "p", 0.0), (model, "temperature", 2.0), (model, "gate", x[0])]
    for module, name, value in changes:
        setattr(module, name, value)
        model.calls = calls
        with rule.paused():
            expected = gradients(model, None, x, y)
        assert_same(trained(model, rule, x, y), expected)


class Conditioned(nn.Module):
    """A hook scales a layer's output by something of this pass, and keeps the result."""

    def __init__(self):
        super().__init__()
        self.layers = models.mlp((6,), 4, hidden=[6, 6, 6], activation="tanh")
        self.layers.fc3.register_forward_hook(self.modulate)
        self.kept = []

    def modulate(self, module, args, output):
        self.kept.append(output.detach())
        return output * self.condition

    def forward(self, x):
        self.condition = x.cos()
        return self.layers(x)


def test_a_head_does_what_a_hook_did_and_does_not_call_it():
    model = Conditioned()
    plain = copy.deepcopy(model)
    rule = fa_runner.attach(model, "AugLocal", example=batch()[0], **EXACT)
    for x, y in (batch(), batch()):
        model.kept.clear()
        assert_same(trained(model, rule, x, y), gradients(plain, None, x, y))
    assert len(model.kept) == 1


def test_a_norm_that_a_hook_keeps_in_eval_mode_is_so_in_the_heads():
    model, (x, y) = models.mlp((6,), 4, hidden=[6, 6], norm="batch"), batch()
    model.norm2.register_forward_pre_hook(lambda norm, _: setattr(norm, "training", False))
    plain = copy.deepcopy(model)
    rule = fa_runner.attach(model, "AugLocal", example=x, update_in_forward=True, **EXACT)
    assert_same(trained(model.train(), rule, x, y), gradients(plain, None, x, y))


def test_a_heads_dropout_moves_no_mask_of_the_model():
    (x, y), found = batch(), []
    for early in (False, True):
        torch.manual_seed(1)
        model = models.mlp((6,), 4, hidden=[8, 8, 8], dropout=0.3)
        rule = fa_runner.attach(model, "AugLocal", example=x, update_in_forward=early)
        assert fa_runner.alignment(rule, F.cross_entropy, x, y)["fc4"]["gradient"] == 0
        found.append([copy.deepcopy(trained(model, rule, x, y)) for _ in range(2)])
    assert_same(*found, 0)


def test_the_model_makes_no_further_pass_for_a_shape_that_it_has_had():
    model, (x, y) = convnet(), batch(2, 8, 8)
    rule = fa_runner.attach(model, "AugLocal", example=x)
    rule.backward(F.cross_entropy, x, y)
    calls = []
    model[3].register_forward_hook(lambda *_: calls.append(1))
    rule.backward(F.cross_entropy, *batch(2, 8, 8))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("depth", "first", "last"),
    [(0, [6, 11], []), (1, [6, 11], [14]), (4, [6, 8, 11, 13], [13, 14, 15])],
)
def test_a_head_has_the_blocks_that_change_the_shape_and_others_evenly(depth, first, last):
    model, x = models.resnet((3, 8, 8), 4, depth=32, width=2), torch.randn(3, 3, 8, 8)
    rule = fa_runner.attach(
        model, "AugLocal", example=x, taps=["block4", "block12"], head_depth=depth
    )
    for head, numbers in zip(rule.modules.values(), (first, last), strict=True):
        blocks = dict.fromkeys(name.partition(".")[0] for name in copied(head))
        assert list(blocks) == [*(f"block{number}" for number in numbers), "fc"]


def test_a_language_models_heads_keep_the_final_norm_and_have_no_output_matrix():
    x, sizes = torch.randint(20, (3, 6)), []
    for vocabulary in (20, 1020):
        rule = fa_runner.attach(language_model(vocabulary), "AugLocal", example=x, taps=["embed"])
        assert copied(rule.modules["embed"])[-2:] == ["norm", "shared_readout"]
        sizes.append(sum(parameter.numel() for parameter in rule.parameters()))
    assert sizes[1] - sizes[0] == 1000  # the bias


def test_copies_are_drawn_afresh_at_the_models_scale_unless_it_has_been_trained():
    model, (x, _) = models.mlp((6,), 4, hidden=[30, 30], norm="layer"), batch()
    model.fc2.weight.data *= 50

    def weight_in_head(**options):
        rule = fa_runner.attach(model, "AugLocal", example=x, **options)
        rule.remove()
        return rule.modules["act1"].fc2.weight

    fresh = weight_in_head()
    assert_same(fresh.std(), model.fc2.weight.std())
    assert F.cosine_similarity(fresh.flatten(), model.fc2.weight.flatten(), 0).abs() < 0.2
    assert fresh.equal(weight_in_head())
    assert not fresh.equal(weight_in_head(seed=1))
    model.norm1.weight.data[0] = 1.1
    assert weight_in_head().equal(model.fc2.weight)
    assert weight_in_head(head_init="fresh").equal(fresh)


def test_a_frozen_weight_is_shared_and_not_stored():
    model, (x, _) = models.mlp((6,), 4, hidden=[8, 8]), batch()
    model.fc2.weight.requires_grad_(False)
    before = model.fc2.weight.clone()
    rule = fa_runner.attach(model, "AugLocal", example=x)
    assert rule.modules["act1"].fc2.weight is model.fc2.weight
    assert model.fc2.weight.equal(before)
    assert "head at act1/fc2.bias" in rule.state_dict()
    assert "head at act1/fc2.weight" not in rule.state_dict()
    model.fc2.weight.requires_grad_(True)
    assert not any(parameter is model.fc2.weight for parameter in rule.parameters())


def test_a_copy_of_the_model_has_heads_of_its_own():
    model, (x, y) = WithFunctions(), batch()
    x = x, torch.randn(5, 3)
    rule = fa_runner.attach(model, "AugLocal", example=x)
    expected = copy.deepcopy(trained(model, rule, x, y))
    twin, its_rule = copy.deepcopy((model, rule))
    for parameter in (*model.parameters(), *rule.parameters()):
        parameter.data.zero_()
    assert_same(trained(twin, its_rule, x, y), expected, 0)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 6)
        self.second = nn.Linear(6, 6)
        self.out = nn.Linear(6, 4)

    def forward(self, x):
        x = self.second(self.first(x).tanh())
        return self.out((x / x.abs().max().item()).tanh())


def test_a_block_that_branches_on_its_values_is_refused():
    model, (x, y) = Routed(), batch()
    rule = fa_runner.attach(model, "AugLocal", example=x)
    with pytest.raises(fa_runner.SetupError, match="branches on its input's values"):
        rule.backward(F.cross_entropy, x, y)
