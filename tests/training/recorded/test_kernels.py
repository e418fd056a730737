"""The quicker kernels give what PyTorch's own do."""

import pytest
import torch
from torch.nn import functional as F

from fa_runner.training.recorded.graph import record
from fa_runner.training.recorded.kernels import with_quicker_kernels
from fa_runner.training.recorded.optimizer import take_step
from fa_runner.training.recorded.simplify import simplified

LAYOUTS = [torch.contiguous_format, torch.channels_last]


def quicker(function, *inputs, **options):
    module = record(function, inputs)
    before = module.code
    assert with_quicker_kernels(module, **options).code != before
    return module(*inputs)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_tanh_is_exact_at_every_size_and_keeps_what_is_not_a_number(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    sizes = torch.logspace(-30, 30, 2**14)
    values = torch.cat([sizes, -sizes, torch.tensor([0, torch.inf, -torch.inf, torch.nan])])
    kept, exact = values.clone(), values.double().tanh().float()
    found = quicker(torch.tanh, values)
    torch.testing.assert_close(found, exact, rtol=1e-6, atol=0, equal_nan=True)
    torch.testing.assert_close(values, kept, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("rows", "on_own_kernels"), [(16, 4), (2**13, 0)])
def test_only_small_products_and_gelus_leave_onednn(rows, on_own_kernels, monkeypatch):
    def gradient(x, weight, bias):
        x = x.detach().requires_grad_()
        output = F.gelu(F.linear(x, weight, bias), approximate="tanh")
        return torch.autograd.grad(output, x, output)[0]

    inputs = torch.randn(rows, 8), torch.randn(6, 8), torch.randn(6)
    module = simplified(record(gradient, inputs))
    monkeypatch.setattr(torch, "get_float32_matmul_precision", lambda: "medium")
    module = with_quicker_kernels(module)
    calls = [node for node in module.graph.nodes if "on_own_kernel" in str(node.target)]
    assert len(calls) == on_own_kernels
    exact = gradient(*(tensor.double() for tensor in inputs))
    torch.testing.assert_close(module(*inputs).double(), exact, rtol=1e-4, atol=1e-4)
    assert torch.backends.mkldnn.enabled


@pytest.mark.parametrize("pool", [1, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_convolutions_gradients(layout, pool):
    def gradients(*given):
        x, weight, bias, signal = (tensor.detach().requires_grad_() for tensor in given)
        maps = F.conv2d(x, weight, bias, padding=1)
        maps = F.max_pool2d(maps, pool) if pool > 1 else maps
        return torch.autograd.grad(maps, (x, weight, bias), signal[..., ::pool, ::pool])

    x, signal = (torch.randn(20, n, 12, 14).to(memory_format=layout) for n in (3, 6))
    inputs = x, torch.randn(6, 3, 3, 3), torch.randn(6), signal
    exact = gradients(*(tensor.double() for tensor in inputs))
    for found, wanted in zip(quicker(gradients, *inputs), exact, strict=True):
        torch.testing.assert_close(found.double(), wanted, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gradient_of_max_pooling_goes_to_the_first_of_equal_corners(layout):
    def gradient(maps, signal):
        maps = maps.detach().requires_grad_()
        return torch.autograd.grad(F.max_pool2d(maps, 2), maps, signal)[0]

    maps = torch.randint(3, (20, 16, 14, 16)).float().to(memory_format=layout)
    signal = torch.randn(20, 16, 7, 8)
    assert torch.equal(quicker(gradient, maps, signal, for_compiler=True), gradient(maps, signal))


@pytest.mark.parametrize(
    "options", [{}, {"weight_decay": 0.1, "maximize": True}, {"amsgrad": True}]
)
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_adams_kernel_gives_the_bits_of_its_step(kind, options):
    def trained(step):
        torch.manual_seed(0)
        weights = [torch.randn(5, 7, requires_grad=True) for _ in range(3)]
        groups = [{"params": weights[:2]}, {"params": weights[2:], "betas": (0.5, 0.9)}]
        optimizer = kind(groups, fused=True, **options)
        for number in range(1, 9):
            optimizer.param_groups[0]["lr"] = 0.1 / number
            for period, weight in enumerate(weights, 1):  # so some start late, and skip steps
                weight.grad = None if number % period else torch.randn(5, 7)
            step(optimizer)
        return weights, optimizer.state_dict()["state"]

    torch.testing.assert_close(trained(take_step), trained(kind.step), rtol=0, atol=0)
