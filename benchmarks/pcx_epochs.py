"""pcx_epochs.py mnist|vgg: PC on random data, in the environment that `make bench` gives pcx.

Each line on standard input starts one training epoch, and a line is printed when that has ended.
The batches lie ready in memory, so none of the time goes to a data loader.
"""

import itertools
import sys

import jax
import numpy as np
import optax
import pcx.functional as transforms
import pcx.nn as layers
import pcx.predictive_coding as coding
import pcx.utils as tools

IS_VGG = sys.argv[1] == "vgg"
WIDTHS = (784, 128, 128, 128, 10)
CHANNELS = (3, 32, 64, 128, 128)
SAMPLE_SHAPE = (3, 32, 32) if IS_VGG else WIDTHS[:1]
SAMPLES = 384 if IS_VGG else 60000
BATCH = 128
STEPS = 8
CACHE = coding.VodeParam.Cache
EACH_SAMPLE = tools.M(coding.VodeParam | CACHE).to((None, 0))
FREE_STATES = tools.M_hasnot(coding.VodeParam, frozen=True)


class Network(coding.EnergyModule):
    def __init__(self) -> None:
        super().__init__()
        self.maps = [layers.Linear(*sizes) for sizes in itertools.pairwise(WIDTHS)]
        if IS_VGG:
            pairs = itertools.pairwise(CHANNELS)
            self.maps = [layers.Conv2d(*sizes, 3, padding=1) for sizes in pairs]
            self.maps.append(layers.Linear(4 * CHANNELS[-1], 10))
            self.pool = layers.MaxPool2d(2, 2)
        self.states = [coding.Vode() for _ in self.maps]
        self.states[-1].h.frozen = True

    def __call__(self, h: jax.Array, target: jax.Array | None) -> None:
        for layer, state in zip(self.maps[:-1], self.states, strict=False):
            h = state(jax.nn.gelu(self.pool(layer(h)) if IS_VGG else layer(h)))
        self.states[-1](self.maps[-1](h.flatten()))
        if target is not None:
            self.states[-1].set("h", target)


@transforms.vmap(EACH_SAMPLE, in_axes=(0, 0), out_axes=0)
def start(x: jax.Array, target: jax.Array, *, model: Network) -> None:
    model(x, target)


@transforms.vmap(EACH_SAMPLE, in_axes=(0,), out_axes=None, axis_name="samples")
def energy(x: jax.Array, *, model: Network) -> jax.Array:
    model(x, None)
    return jax.lax.psum(model.energy(), "samples")


def slope(of: tools.M, x: jax.Array, model: Network) -> Network:
    with tools.step(model, clear_params=CACHE):
        return transforms.value_and_grad(of.to([False, True]))(energy)(x, model=model)[1]["model"]


@transforms.jit()
def step(
    x: jax.Array, target: jax.Array, *, model: Network, weights: tools.Optim, states: tools.Optim
) -> None:
    model.train()
    with tools.step(model, coding.STATUS.INIT, clear_params=CACHE):
        start(x, target, model=model)
    states.init(FREE_STATES(model))
    for _ in range(STEPS):
        states.step(model, slope(tools.M_hasnot(coding.VodeParam, frozen=True), x, model))
    states.clear()
    weights.step(model, slope(tools.M(layers.LayerParam), x, model), scale_by=1 / BATCH)


def main() -> None:
    model, random = Network(), np.random.default_rng(0)
    trained = tools.M(layers.LayerParam)(model)
    weights = tools.Optim(lambda: optax.adamw(2.97e-4, weight_decay=3.6e-4), trained)
    states = tools.Optim(lambda: optax.sgd(0.0105, momentum=0.65))
    images = random.uniform(-1, 1, (SAMPLES // BATCH, BATCH, *SAMPLE_SHAPE)).astype(np.float32)
    targets = np.eye(10, dtype=np.float32)[random.integers(0, 10, images.shape[:2])]
    batches = jax.device_put(list(zip(images, targets, strict=True)))
    first = np.array(model.maps[1].nn.weight.get())
    for _ in sys.stdin:
        for x, target in batches:
            step(x, target, model=model, weights=weights, states=states)
        print(np.abs(model.maps[1].nn.weight.get() - first).max(), flush=True)


if __name__ == "__main__":
    main()
