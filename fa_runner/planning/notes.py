"""What a user should hear about a plan that is not what the rule's name suggests."""

from fa_runner.errors import listing
from fa_runner.graph.dataflow import upstream
from fa_runner.planning.plan import Plan


def inner_note(plan: Plan) -> str | None:
    """Names the layers of a direct rule that no tap's signal reaches directly."""
    tapped = plan.tapped_nodes()
    reached = upstream(tapped, lambda node: bool(node.layer or node in tapped))
    direct = {node.name for node in reached if node.layer} | set(plan.output_layers)
    hidden = dict.fromkeys(node.name for node in plan.flow.nodes if node.layer)
    served = [n for n in hidden if plan.assignment[n].tapped and n not in plan.output_layers]
    fallen = [name for name in served if name not in direct]
    if not fallen:
        return None
    return (
        f"{len(fallen)} of {len(served)} hidden layers have no tap of their own, and learn by the "
        f"inner rule, {plan.assignment.inner.name}: {listing(fallen)}."
    )
