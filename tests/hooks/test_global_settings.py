"""What a user's program has set in torch is still so after each of our calls."""

import subprocess
import sys

import pytest
import torch
from commands import ONE_THREAD
from nets import batch, mlp
from torch.nn import functional as F

import fa_runner

PROGRAM = """
import random, sys, warnings
import numpy as np
import torch, torch._dynamo, torch._functorch.config, torch._inductor.config
from torch import nn
from torch.nn import functional as F
from torch.nn.modules import module
from torch.optim import optimizer

def settings():
    backends = torch.backends
    configs = torch._dynamo.config, torch._functorch.config, torch._inductor.config
    kinds = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv
    return {
        "configs": [config.get_config_copy() for config in configs],
        "precision": [kind.fp32_precision for kind in kinds],
        "kernels": [backends.mkldnn.enabled, backends.cudnn.benchmark],
        "attention": [backends.cuda.flash_sdp_enabled(), backends.mha.get_fastpath_enabled()],
        "modes": [torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()],
        "defaults": [torch.get_default_dtype(), torch.get_default_device()],
        "threads": torch.get_num_threads(),
        "denormals": torch.tensor(1e-40).mul(1).item(),
        "streams": [torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state())],
        "hooks": [len(module._global_forward_hooks), len(optimizer._global_optimizer_pre_hooks)],
    }

def check(what):
    assert not (moved := [k for k, v in settings().items() if v != before[k]]), (what, moved)

torch.set_float32_matmul_precision("medium")
model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
x, y = torch.randn(5, 6), torch.randint(3, (5,))
compilations = []
double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: compilations.append(1) or graph)
double(x)
before = settings()

import fa_runner
from fa_runner import *
check("import")
for mode in ("BP", "FA", "KP", "DFA", "local", "FDFA", "PC", "NP", "MeZO"):
    rule = attach(model, mode, example=x)
    check(("attach", mode))
    alignment(rule, F.cross_entropy, x, y)
    check(("alignment", mode))
    rule.remove()
    check(("remove", mode))
load_model(sys.argv[1])
check("load_model")
double(x)
assert len(compilations) == 1
"""


@pytest.fixture
def run_folder(fa_run):
    """Of a run whose rule is attached again when it is loaded."""
    return fa_run("mode=DFA", "model.hidden=[8]", "epochs=1", "mode.weight_bits=8").folder


@pytest.mark.zoo
def test_torchs_settings_and_compiled_graphs_outlast_our_calls(run_folder):
    command = [sys.executable, "-c", PROGRAM, str(run_folder)]
    done = subprocess.run(command, env=ONE_THREAD, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_an_attached_rule_leaves_the_compilers_config_alone():
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=True):
        before = torch._dynamo.config.get_config_copy()
        fa_runner.attach(mlp(), "DFA", example=batch()[0])
        assert torch._dynamo.config.get_config_copy() == before


class Jittering(fa_runner.PassRule):
    def train(self, network, x, y):
        trace = network.run(x, lambda name, h: h + torch.randn_like(h))
        network.backward(loss := network.loss(trace))
        return trace.output, loss


def test_work_on_the_cpu_does_not_seed_a_gpu(run_folder, monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    x, y = batch()
    fa_runner.attach(mlp(), "DFA", example=x, distribution=torch.nn.init.normal_)
    rule = fa_runner.attach(mlp(), Jittering, example=x)
    fa_runner.alignment(rule, F.cross_entropy, x, y)
    fa_runner.load_model(run_folder)
    assert seeds == []
