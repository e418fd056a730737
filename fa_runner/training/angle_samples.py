"""How many samples the angles can take, without holding more than the step does."""

from fa_runner.schema import Settings
from fa_runner.training.setup.assembly import Assembly
from fa_runner.training.setup.memory import bytes_of

_LEAST_ROOM = 2**28  # which the angles may take beside any step
_PER_ACTIVATION = 2  # backprop's graph, and the rule's δ
_PER_LARGEST_WEIGHT = 4  # what computing one angle takes
_MOMENTS = 2  # of each weight, under Adam


def angle_samples(settings: Settings, parts: Assembly) -> tuple[int, str | None]:
    """0 if there are to be no angles. With it comes a remark, if they cannot have a whole batch."""
    available = len(parts.splits.train)
    if settings.alignment.samples:
        return min(settings.alignment.samples, available), None
    wanted = min(max(2, settings.batch_size), available)
    weights = [weight for weight in parts.model.parameters() if weight.requires_grad]
    gradients = bytes_of(weights)
    moments = 0 if parts.steps_in_place else _MOMENTS * gradients
    between_steps = bytes_of(parts.model.parameters()) + moments
    freed = max(0, parts.step_bytes - between_steps)
    room = max(freed, min(_LEAST_ROOM, freed + parts.spare_bytes))

    of_layers = (bytes_of(layer.weight_parameters()) for layer in parts.rule.plan.flow.called)
    fixed = gradients + _PER_LARGEST_WEIGHT * max(of_layers, default=0)
    fixed += bytes_of(parts.stage.absent) if parts.stage else 0
    fitting = int((room - fixed) // (_PER_ACTIVATION * parts.activations.total))
    if fitting >= wanted:
        return wanted, None
    cause = f"Angles on {wanted} samples would need more memory than a step, so"
    if fitting < 2:
        return 0, f"{cause} there are none. alignment.samples asks for them."
    return fitting, f"{cause} they are of {fitting}. alignment.samples sets that number."
