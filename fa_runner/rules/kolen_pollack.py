from fa_runner.rules.base import LayerwiseRule


class KP(LayerwiseRule):
    """Kolen-Pollack (Akrout et al. 2019): h receives δ′B, and B takes W's update and decay.

    W − B then shrinks by the decay alone, so the optimizer needs some weight decay.
    """

    learns_feedback = True
