from fa_runner.rules.base import LayerwiseRule


class FA(LayerwiseRule):
    """Feedback alignment (Lillicrap et al. 2016): h receives δ′B, with B fixed and random."""
