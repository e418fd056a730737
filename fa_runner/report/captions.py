"""The words under a table."""

from collections.abc import Callable, Sequence
from pathlib import PurePath

from fa_runner.report.comparison import Comparison
from fa_runner.report.marks import KINDS
from fa_runner.report.rows import Group, Row, extremes, follows, grouped, varies
from fa_runner.report.text import display_name, one_line, title
from fa_runner.store.format import GROUPS

_SOURCES = {
    "searched": "searched on the validation set",
    "tuned": "tuned in advance by fa-runner's authors, on the validation set",
    "published": "borrowed from the published protocol",
    "borrowed": "borrowed from another setting, and not tuned for this one",
    "given": "set by hand",
    None: "of an origin that was not recorded",
}
COUNTED = "Costs are of one training pass, without the optimizer, any K-FAC or the angles."


def caption(comparison: Comparison) -> str:
    groups = [row.group for row in comparison.rows]
    shared = [key for key in ("dataset.name", "model.name") if key not in comparison.columns]
    sources = {group.runs[0].result["data"]["source"] for group in groups}
    about = [groups[0].settings[key] for key in shared]
    about += [f"data: {source}" for source in sources if len(sources) == 1]
    text = f"{', '.join(about)}. " if about else ""
    text += "Mean ± sample deviation over n seeds; angles to backprop are means over hidden layers."
    if any(group.cost for group in groups):
        text += f" MFLOP and activations are for one sample. {COUNTED}"
    return one_line(
        " ".join(
            filter(None, [text, origins(comparison), projections(comparison), tuning(comparison)])
        )
    )


def legend_of_marks(comparison: Comparison) -> str:
    """What the symbols in the paper's table stand for."""
    sentences = []
    for kind in KINDS:
        marks = [mark for row in comparison.rows for mark in row.marks if mark.kind is kind]
        if marks:
            seeds = ", on one seed or more" if any(mark.is_partial for mark in marks) else ""
            effect = "; left out of all comparisons" if kind.disqualifies else ""
            sentences.append(f"{kind.symbol} {kind.legend}{seeds}{effect}.")
    return " ".join(sentences)


def differences(comparison: Comparison, shown: Sequence[str]) -> str:
    """All that differs between rules on one task, besides the keys that the table has `shown`."""
    groups = [row.group for row in comparison.rows]
    tasks = grouped(groups, lambda group: (group.settings["data"], group.settings["model.name"]))
    sentences = []
    for key in dict.fromkeys(key for group in groups for key in group.settings):
        # An option that only some choices have comes with the choice.
        owner, having = key.partition(".")[0], [g for g in groups if key in g.settings]
        is_own = owner in GROUPS and not any(
            varies(key, [g for g in t if g in having]) for t in tasks
        )
        said_elsewhere = (*shown, "lr", "output_lr", "init_digest", "mode.error_at")
        if key in said_elsewhere or key.endswith(("_target_", "_split_", "_weights_")) or is_own:
            continue
        if key in ("mode._code_", "mode._revision_") and follows(["mode.name"], key, having):
            continue
        if any(varies(key, task) for task in tasks):
            name = "Optimizer" if key == "optimizer.name" else title(key)
            name = name.replace("lr_scale.", "Factor on the rate of ")
            values = _by_rows(comparison, having, lambda g: display_name(key, g.shown(key)))  # noqa: B023
            sentences.append(f"{name}: {values}.")
    return " ".join(sentences)


def regression_loss(comparison: Comparison) -> str:
    """What the loss of the regressions is, if that is the same for all of them."""
    finished = (run for row in comparison.rows for run in row.group.finished)
    runs = [run for run in finished if run.scoring.task == "regression"]
    if not runs or any(("loss", "mse") not in run.loss_units for run in runs):
        return ""
    scaled = all(run.result["data"].get("scaled_targets") for run in runs)
    return f"The regression loss is the mean squared error{' of standardised targets' * scaled}."


def rates(comparison: Comparison, shown: Sequence[str]) -> str:
    """Each row's learning rate, and where it comes from."""
    sources = {row.group: _SOURCES[_source(row)] for row in comparison.rows}
    values = "" if "lr" in shown else _by_rows(comparison, list(sources), lambda g: g.shown("lr"))
    origin = f"The rates were {_by_rows(comparison, list(sources), sources.__getitem__)}."
    if set(sources.values()) == {_SOURCES["searched"]}:
        origin = ""  # `tuning` says it, with the budget
    return f"Learning rate: {values}. {origin}".strip() if values else origin


def output_rates(comparison: Comparison) -> str:
    """If any row has an `output_lr`. A factor in `lr_scale` may replace that, and is said apart."""
    groups = [row.group for row in comparison.rows]
    groups = [group for group in groups if not group.runs[0].result["config"].get("lr_scale")]
    if not any(group.settings.get("output_lr") for group in groups):
        return ""
    return f"Rate of the output layer: {_by_rows(comparison, groups, lambda g: g.output_rate)}."


def _source(row: Row) -> str | None:
    if varies("lr", row.rivals) or any("lr" in search.keys for search in row.searches):
        return "searched"
    return row.group.runs[0].result["config"].get("lr_source")


def _by_rows(comparison: Comparison, groups: list[Group], text: Callable[[Group], str]) -> str:
    """Such as "AdamW for Kolen–Pollack; Adam for the others"."""
    *rarer, commonest = sorted(grouped(groups, text), key=len)
    keys = ["mode.name"]
    for key in comparison.naming:
        if any(len(set(map(text, same))) > 1 for same in _alike_in(keys, groups)):
            keys.append(key)

    def listed(alike: list[Group]) -> str:
        names = (
            " ".join(
                display_name(k, g.shown(k)) if k.endswith(".name") else f"{title(k)}={g.shown(k)}"
                for k in keys
            )
            for g in alike
        )
        return f"{text(alike[0])} for {', '.join(dict.fromkeys(names))}"

    is_everyone = len(groups) == len(comparison.rows)
    if not rarer and is_everyone:
        return text(commonest[0])
    rest = f"{text(commonest[0])} for the others{' that have it' * (not is_everyone)}"
    is_short = len(commonest) < (2 if is_everyone else 4) or not rarer
    return "; ".join([*map(listed, rarer), listed(commonest) if is_short else rest])


def _alike_in(keys: list[str], groups: list[Group]) -> list[list[Group]]:
    return grouped(groups, lambda group: tuple(map(group.settings.get, keys)))


def origins(comparison: Comparison) -> str:
    """Which rows owe their weights to another run, or to their publisher."""
    sentences = []
    for alike in grouped((row.group for row in comparison.rows), _origin):
        if origin := _origin(alike[0]):
            every = len(alike) == len(comparison.rows)
            labels = "Each row" if every else f"{', '.join(map(comparison.label, alike))}:"
            sentences.append(f"{labels} {origin}.")
    return " ".join(sentences)


def projections(comparison: Comparison) -> str:
    """Which rows use the output layer's transposed weights, against their rule's definition."""
    rows = (row.group for row in comparison.rows)
    names = [named(comparison, g) for g in rows if g.settings.get("mode.error_at") == "features"]
    return bool(names) * (
        f"Under {', '.join(dict.fromkeys(names))} the output layer backpropagates, and the "
        "gradient at its input is projected (error_at=features)."
    )


def _origin(group: Group) -> str:
    result = group.runs[0].result
    if not result["config"].get("init_from"):
        model = result["config"]["model"]
        if "weights" not in result or not (model.get("pretrained") or model.get("weights")):
            return ""
        return (
            f"starts from the weights of {PurePath(model['arch']).name} ({result['weights'][:6]})"
        )
    run = "another run"
    if origin := result.get("origin"):
        run = f"epoch {origin['epoch']} of another run, under {origin['mode']}"
    if result["config"]["epochs"]:
        return f"starts from {run}"
    return f"only evaluates the weights from {run}"


def tuning(comparison: Comparison) -> str:
    """What was chosen on the validation set, and with what budget."""
    budgets = dict.fromkeys(map(_budget, comparison.rows))
    if not any(row.searches for row in comparison.rows) and not comparison.tuned:
        return ""
    keys = comparison.tuned or [k for r in comparison.rows for s in r.searches for k in s.keys]
    chosen = f"{', '.join(map(title, dict.fromkeys(keys)))} chosen on the validation set"
    if len(budgets) == 1:
        return f"{chosen}, for each row from {next(iter(budgets))}."
    shares = []
    for budget in budgets:
        labels = [comparison.label(row.group) for row in comparison.rows if _budget(row) == budget]
        shares.append(f"{budget} for {', '.join(labels)}")
    return f"{chosen}, with unequal budgets: {'; '.join(shares)}."


def edges(comparison: Comparison) -> str:
    """Which winners may not be the best, since nothing beyond them was tried."""
    found = [
        (row, *pair) for row in comparison.rows for pair in extremes(row, comparison.tuned).items()
    ]
    sentences = []
    for alike in grouped(found, lambda entry: entry[1:]):
        _, key, side = alike[0]
        names = dict.fromkeys(named(comparison, row.group) for row, _, _ in alike)
        subject = "rate" if key == "lr" else title(key)
        sentences.append(f"The best {subject} was the {side} tried for {', '.join(names)}.")
    return " ".join(sentences)


def named(comparison: Comparison, group: Group, *leaving_out: str) -> str:
    rest = comparison.label(group, leaving_out).removeprefix(group.mode)
    return display_name("mode.name", group.mode) + rest


def _budget(row: Row) -> str:
    if not row.searches:
        return counted(len(row.rivals), "setting")
    spans = [f"{key} {span}" for search in row.searches for key, span in search.ranges.items()]
    return (
        f"{counted(row.trials, 'trial')} on the first seed over {', '.join(dict.fromkeys(spans))}"
    )


def notes(comparison: Comparison) -> list[str]:
    failures = [f"{r.folder.name} {r.status}: {r.result['error']}" for r in comparison.unfinished]
    return [one_line(note) for note in (*comparison.warnings, *failures)]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
