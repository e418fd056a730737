"""Models whose layers differ from pass to pass: LayerDrop, and mixtures of experts."""

import pytest
import torch
from nets import assert_same, batch, copy_weights_to_feedback, gradients
from torch import nn
from torch.nn import functional as F

import fa_runner
from fa_runner.hooks.state import LoopPromises


class Dropping(nn.Module):
    def __init__(self, chance):
        super().__init__()
        self.first, self.last, self.chance = nn.Linear(6, 6), nn.Linear(6, 4), chance
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(3))

    def forward(self, x):
        h, self.ran = self.first(x).tanh(), [(self.first, x)]
        for block in self.blocks:
            if not (self.training and torch.rand(()) < self.chance):
                self.ran.append((block[0], h.detach()))
                h = block(h)
        return self.last(h)


@pytest.mark.parametrize("chance", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("with_promises", [False, True])
def test_layerdrop_gives_the_layers_that_ran_their_own_signal(chance, with_promises):
    model, (x, y) = Dropping(chance).double(), batch()
    rule = fa_runner.attach(model, "DRTP", example=x)
    if with_promises:
        rule.loop.promise(LoopPromises(sees_only_logits=True, calls_backward=True))
    layers = [model.first, *(block[0] for block in model.blocks)]
    matrices = dict(zip(layers, rule.feedback.values(), strict=True))
    for _ in range(12):
        found = gradients(model, rule, x, y)
        assert len(found) == 2 * len(model.ran) + 2
        with torch.no_grad():
            for layer, inputs in model.ran:
                delta = matrices[layer][y] / 5 * (1 - layer(inputs).tanh() ** 2)
                assert_same(layer.weight.grad, delta.T @ inputs)


@pytest.mark.parametrize("position", ["activation", "input"])
def test_layerdrop_in_a_transformer_lets_no_backprop_through(position):
    import transformers

    sizes = {"hidden_size": 8, "ffn_dim": 8, "word_embed_proj_dim": 8, "num_attention_heads": 2}
    config = transformers.OPTConfig(
        vocab_size=9, num_hidden_layers=3, layerdrop=0.5, tie_word_embeddings=False, **sizes
    )
    model, x = transformers.OPTForCausalLM(config).train(), torch.randint(3, 9, (2, 4))
    options = {"output": "lm_head", "inner": "FA", "tap_position": position}
    rule = fa_runner.attach(model, "DFA", example={"input_ids": x}, **options)
    below = [model.model.decoder.embed_tokens, *(ly.fc1 for ly in model.model.decoder.layers)]
    for has_feedback in (True, False):
        model.zero_grad()
        for _ in range(12):
            model(input_ids=x, labels=x).loss.backward()
        assert [bool(layer.weight.grad.any()) for layer in below] == [has_feedback] * 4
        for matrix in rule.feedback.values():
            matrix.zero_()


def test_a_layer_that_the_example_missed_and_no_signal_reaches_is_refused():
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.extra, self.out = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 4)
            self.act = nn.Tanh()

        def forward(self, x):
            h = self.act(self.a(x))
            return self.out(self.extra(h) if len(x) > 3 else h)

    model, (x, _) = Late().double(), batch()
    fa_runner.attach(model, "DFA", example=x[:2])
    with pytest.raises(RuntimeError, match="No signal reaches 'extra'"):
        model(x)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_fa_reaches_each_of_mixtrals_experts(implementation):
    transformers = pytest.importorskip("transformers", "5", "Its experts are not stacked yet.")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.MixtralConfig(
        **{"vocab_size": 9, "num_hidden_layers": 1, "num_key_value_heads": 2, **sizes},
        **{"num_local_experts": 4, "initializer_range": 0.3, "use_cache": False},
        experts_implementation=implementation,
    )
    model, x = (
        transformers.MixtralForCausalLM(config).train(),
        {"input_ids": torch.randint(9, (4, 6))},
    )

    def found():
        return gradients(model, None, x, None, lambda output, _: output.logits.square().mean())

    backprop = found()
    # One token meets only two of the experts.
    rule = fa_runner.attach(model, "FA", example={"input_ids": x["input_ids"][:1, :1]})
    copy_weights_to_feedback(model, rule)
    assert_same(found(), backprop, 1e-6)
    stack = "model.layers.0.mlp.experts"
    for expert in range(4):
        rule.feedback[f"{stack}.down_proj"][expert].zero_()
        reached = found()[f"{stack}.gate_up_proj"].flatten(1).any(1)
        assert reached.tolist() == [other > expert for other in range(4)]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_fdfa_passes_its_tangents_through_a_fused_recurrence(kind):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.rnn, self.out = (
                nn.Linear(6, 4),
                kind(4, 4, batch_first=True),
                nn.Linear(4, 4),
            )

        def forward(self, x):
            return self.out(self.rnn(self.a(x).tanh())[0].mean(1))

    (x, y), found = batch(3, 6), []
    for options in ({"backprop": ["rnn"]}, {}):
        torch.manual_seed(0)
        rule = fa_runner.attach(Net(), "FDFA", example=x.float(), taps=["a:tanh"], **options)
        rule.backward(F.cross_entropy, x.float(), y)
        found.append(rule.state_dict()["a:tanh/mean"])
    assert found[0].any()
    assert_same(*found, 1e-6)
