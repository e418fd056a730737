"""Backprop, through the whole model or through its output layer alone."""

import torch

from benchmarks.by_hand.chain import Chain, Pass


def backprop(rule: str, chain: Chain) -> Pass:
    return Pass(lambda: chain.loss(chain.logits()).backward())


def shallow(rule: str, chain: Chain) -> Pass:
    def train() -> None:
        h = chain.x
        with torch.no_grad():
            for block in chain.blocks:
                h = block(h)
        chain.loss(chain.output(h)).backward()

    return Pass(train)
