"""Each rule's pass at its defaults, as a researcher would write it, with no hooks."""

from benchmarks.by_hand import baselines, direct, energy, forward_only, layerwise, local, noise
from benchmarks.by_hand.chain import Chain, Pass
from benchmarks.by_hand.targets import dtp

_FOR_ANY_CHAIN = {
    "BP": baselines.backprop,
    "shallow": baselines.shallow,
    **dict.fromkeys(("FA", "uSF", "frSF", "brSF", "KP", "WM"), layerwise.layerwise),
    **dict.fromkeys(("DFA", "DRTP", "sDFA", "noisyDFA", "DKP", "F3"), direct.direct),
    "NDFA": direct.ndfa,
    "FDFA": direct.fdfa,
    "local": local.local,
    "predsim": local.predsim,
    "CwComp": local.cwcomp,
    **dict.fromkeys(("PC", "PCALM"), energy.pc),
    "ePC": energy.epc,
    "EP": energy.ep,
    "DTP": dtp,
    "NP": noise.node_perturbation,
    "MeZO": noise.mezo,
}
_FOR_AN_MLP = {
    "AugLocal": local.auglocal,
    "PEPITA": forward_only.pepita,
    "FF": forward_only.forward_forward,
    "SoftHebb": forward_only.soft_hebb,
}
RULES = _FOR_ANY_CHAIN | _FOR_AN_MLP


def serves(rule: str, chain: Chain) -> bool:
    return rule in (RULES if chain.is_mlp else _FOR_ANY_CHAIN)


def pass_by_hand(rule: str, chain: Chain) -> Pass:
    """Some passes change the chain's model, so give each its own."""
    return RULES[rule](rule, chain)
