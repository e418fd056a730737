from fa_runner.rules.dfa import DFA


class DKP(DFA):
    """Direct Kolen-Pollack (Webster et al. 2020): h receives eB, and B has the gradient eᵀh."""

    learns_feedback = True
