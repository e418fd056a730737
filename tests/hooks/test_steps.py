"""`batch.step` and `network.step` count the real steps, in any loop."""

import copy

import pytest
import torch
from loops import loop_on
from nets import assert_same, batch, gradients, mlp
from torch.nn import functional as F

import fa_runner

CPU = torch.device("cpu")
SEEN = []


@pytest.fixture(autouse=True)
def nothing_seen():
    SEEN.clear()


class Direct(fa_runner.DirectRule):
    needs_error = False
    needs_targets = True

    def source(self, error, batch):
        SEEN.append(batch.step)
        return batch.targets


class AtTaps(fa_runner.TapRule):
    def signal(self, visit):
        SEEN.append(visit.batch.step)
        return visit.activity


class TwoPasses(fa_runner.PassRule):
    def train(self, network, x, y):
        for _ in range(2):
            trace = network.run(x)
            network.backward(loss := network.loss(trace))
            SEEN.extend([network.step, network.batch(trace).step])
        return trace.output, loss


def steps_seen():
    seen = set(SEEN)
    SEEN.clear()
    return seen


@pytest.mark.parametrize("kind", [Direct, AtTaps, TwoPasses])
def test_only_real_passes_count_and_the_count_is_saved(kind):
    model = mlp()
    x, y = batch()
    rule = fa_runner.attach(model, kind, example=x)
    for step in range(3):
        rule.backward(F.cross_entropy, x, y)
        assert steps_seen() == {step}
        fa_runner.alignment(rule, F.cross_entropy, x, y)
        assert steps_seen() == {step + 1}
        with rule.paused():
            rule.backward(F.cross_entropy, x, y)
        with torch.no_grad():
            model(x)
    resumed = fa_runner.attach(mlp(), kind, example=x)
    resumed.load_state_dict(rule.state_dict())
    resumed.backward(F.cross_entropy, x, y)
    assert steps_seen() == {3}


def test_a_plain_loop_counts_each_backward_pass_that_follows_a_call():
    model = mlp()
    x, y = batch()
    rule = fa_runner.attach(model, Direct, example=x)
    rule.loop.keep_targets(y, None, None)
    for step in range(3):
        model(x)  # whose result is dropped
        loss = F.cross_entropy(model(x), y) + F.cross_entropy(model(-x), y)
        fa_runner.alignment(rule, F.cross_entropy, x, y)
        loss.backward()
        model[0].weight.square().sum().backward()
        assert steps_seen() == {step}
    twin = copy.deepcopy(model)
    for step in (3, 4):
        F.cross_entropy(twin(x), y).backward()
        assert steps_seen() == {step}


def test_updates_in_the_forward_pass_are_one_step():
    model = mlp()
    x, y = batch()
    rule = fa_runner.attach(model, Direct, example=x)
    rule.loop.update_in_forward_where_possible()
    for step in range(3):
        gradients(model, rule, x, y)
        assert len(SEEN) == 2
        assert steps_seen() == {step}


def test_the_count_is_saved_before_the_rule_first_reads_it():
    class Late(fa_runner.DirectRule):
        def source(self, error, batch):
            if len(error) == 1:
                SEEN.append(batch.step)
            return error

    x, y = batch()
    rule = fa_runner.attach(mlp(), Late, example=x)
    rule.backward(F.cross_entropy, x, y)
    resumed = fa_runner.attach(mlp(), Late, example=x)
    resumed.load_state_dict(rule.state_dict())
    resumed.backward(F.cross_entropy, x[:1], y[:1])
    assert steps_seen() == {1}


class Cycling(fa_runner.DirectRule):
    pure = True

    def source(self, error, batch):
        return error * (batch.step % 4)


def test_a_compiled_model_has_the_step_of_each_pass():
    torch.compiler.reset()
    model = mlp()
    plain = copy.deepcopy(model)
    x, y = batch()
    dfa = gradients(plain, fa_runner.attach(plain, "DFA", example=x), x, y)["0.weight"]
    rule = fa_runner.attach(model, Cycling, example=x)
    model.compile(backend="aot_eager")
    for step in range(6):
        assert_same(gradients(model, rule, x, y)["0.weight"], dfa * (step % 4))


CYCLING = "mode=DFA", f"mode._target_={__name__}.Cycling", "model.hidden=[8]", "batch_size=500"


def test_a_pure_rule_that_reads_the_step_is_not_recorded(fa_run):
    together = fa_run("-m", *CYCLING, "epochs=2", "seed=0,1", "stack=2")
    assert "reads the step's number" in together.out
    alone = fa_run(*CYCLING, "epochs=2")
    assert together.results[0]["test_loss"] == alone.result["test_loss"]


@pytest.mark.zoo
def test_compile_gives_a_pure_rule_its_step(fa_run):
    compiled = fa_run(*CYCLING, "epochs=2", "compile=true")
    assert "Only the model is compiled, because its rule reads the step" in compiled.out
    assert_same(compiled.weights, fa_run(*CYCLING, "epochs=2").weights, 1e-4)


def test_a_checkpoint_without_the_count_resumes_at_the_step_of_its_progress():
    words = "mode=DFA", f"mode._target_={__name__}.Direct", "model.hidden=[8]"
    loop = loop_on(CPU, *words)
    for _ in range(2):
        loop.advance()
    assert steps_seen() == {0, 1}
    state = loop.state_dict()
    del state["rule"]["step counter/taken"]
    resumed = loop_on(CPU, *words)
    SEEN.clear()  # counting the cost has made a pass
    resumed.load_state_dict(state)
    resumed.advance()
    assert steps_seen() == {2}
