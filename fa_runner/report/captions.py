"""The words under a table."""

from fa_runner.report.comparison import Comparison
from fa_runner.report.groups import Group, grouped
from fa_runner.report.markup import one_line
from fa_runner.report.names import title
from fa_runner.report.tuning import Row


def caption(comparison: Comparison) -> str:
    groups = [row.group for row in comparison.rows]
    shared = [key for key in ("dataset.name", "model.name") if key not in comparison.columns]
    sources = {group.runs[0].result["data"]["source"] for group in groups}
    about = [groups[0].settings[key] for key in shared]
    about += [f"data: {source}" for source in sources if len(sources) == 1]
    text = f"{', '.join(about)}. " if about else ""
    text += "Mean ± sample deviation over n seeds; angles to backprop are means over hidden layers."
    return one_line(" ".join(filter(None, [text, origins(comparison), tuning(comparison)])))


def origins(comparison: Comparison) -> str:
    """Which rows owe their weights to another run."""
    sentences = []
    for alike in grouped((row.group for row in comparison.rows), _origin):
        if origin := _origin(alike[0]):
            every = len(alike) == len(comparison.rows)
            labels = "Each row" if every else ", ".join(map(comparison.label, alike))
            sentences.append(f"{labels}: {origin}.")
    return " ".join(sentences)


def _origin(group: Group) -> str:
    result = group.runs[0].result
    if not result["config"].get("init_from"):
        return ""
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
