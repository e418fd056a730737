"""What a researcher would run in our place, with PyTorch's own settings."""

import contextlib
import copy
import subprocess
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision import datasets, transforms


@contextlib.contextmanager
def stock_products() -> Iterator[None]:
    """Takes back the runner's choice of oneDNN, which would otherwise speed up its rivals too."""
    ours = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(ours)


def plain_loop(data_dir: Path, device: torch.device) -> Callable[[], None]:
    """One epoch of backprop on 784-1000-10 at batch 60, with its test pass."""
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.13, 0.31)])
    train, test = (
        DataLoader(datasets.MNIST(data_dir, train=part, transform=transform), size, shuffle=part)
        for part, size in ((True, 60), (False, 1000))
    )
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 1000), nn.Tanh(), nn.Linear(1000, 10))
    optimizer = torch.optim.Adam(model.to(device).parameters(), 1.5e-4)

    @stock_products()
    def epoch() -> None:
        for x, y in train:
            optimizer.zero_grad()
            F.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
        with torch.no_grad():
            sum(int((model(x.to(device)).argmax(1).cpu() == y).sum()) for x, y in test)

    return epoch


def careful_drtp_loop(data_dir: Path, device: torch.device) -> Callable[[], None]:
    """The same epoch under DRTP, written for this one network: data in memory, and fused Adam.

    It gets the runner's choice of kernels, so only the runner's overhead is compared.
    """
    (x, y), (test_x, test_y) = (
        ((part.data.flatten(1) / 255).to(device), part.targets.to(device))
        for part in (datasets.MNIST(data_dir, train=train) for train in (True, False))
    )
    hidden, output = nn.Linear(784, 1000).to(device), nn.Linear(1000, 10).to(device)
    feedback, t = torch.randn(10, 1000, device=device) / 22, F.one_hot(y, 10).float()
    optimizer = torch.optim.Adam([*hidden.parameters(), *output.parameters()], 1.5e-4, fused=True)

    def epoch() -> None:
        for rows in torch.randperm(len(x), device=device).split(60):
            optimizer.zero_grad()
            h, targets = hidden(x[rows]).tanh(), t[rows]
            loss = F.binary_cross_entropy_with_logits(output(h.detach()), targets)
            torch.autograd.backward([loss, h], [None, targets @ feedback])
            optimizer.step()
        with torch.no_grad():
            pairs = zip(test_x.split(1000), test_y.split(1000), strict=True)
            int(sum((output(hidden(a).tanh()).argmax(1) == b).sum() for a, b in pairs))

    return epoch


def biotorch_step(network: nn.Sequential, x: Tensor, y: Tensor) -> Callable[[], None]:
    from biotorch.module.biomodule import BioModule

    warnings.filterwarnings("ignore", "Using a non-full backward hook")
    with contextlib.redirect_stdout(None):
        model = BioModule(copy.deepcopy(network), mode="dfa", output_dim=10).to(x.device)
    optimizer, criterion, x = (
        torch.optim.Adam(model.parameters(), 1e-4),
        nn.CrossEntropyLoss(),
        x.contiguous(),
    )

    def step() -> None:
        optimizer.zero_grad()
        criterion(model(x, y, criterion), y).backward()
        optimizer.step()

    return step


@contextlib.contextmanager
def pcx_epochs(network: str) -> Iterator[Callable[[], None]]:
    """Gives a function that has pcx train for one epoch, in its own process and environment."""
    here = Path(__file__).parent
    command = [here.parent / ".venv" / "pcx" / "bin" / "python", "-P", here / "pcx_epochs.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, network], text=True, **pipes) as peer:

        def epoch() -> None:
            print(file=peer.stdin, flush=True)
            if not float(peer.stdout.readline() or 0) > 0:
                raise RuntimeError("pcx has not changed its weights.")

        yield epoch


def products_alone(network: nn.Sequential, x: Tensor) -> Callable[[], None]:
    """The floor of a direct rule's step: each layer's output and its weight's gradient."""
    work = []
    for module in network:
        if isinstance(module, nn.Linear | nn.Conv2d):
            work.append((module, x))
        x = module(x).detach()

    def step() -> None:
        for module, inputs in work:
            output = module(inputs)
            torch.autograd.grad(output, module.weight, output.detach())

    return step
