"""The sentences of a caption that say how its rows were trained.

Every setting is named that differs between rows or from its default, so a new key needs no entry.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import fa_runner
from fa_runner.report.comparison import Comparison
from fa_runner.report.facts import rate_source
from fa_runner.report.layout import varied
from fa_runner.report.names import DATA, MODEL, PARTS_OF_NAME, RULE, START, place_of
from fa_runner.report.rows import Group, Row, extremes, follows, grouped, varies
from fa_runner.report.words import capitalised, counted, listed, value_in_words
from fa_runner.schema import Mode
from fa_runner.store.format import GROUPS
from fa_runner.store.runs import Range

# A reader expects these, even at their defaults.
_ALWAYS = ("epochs", "batch_size", "optimizer.name", "scheduler.name")
# These have sentences of their own.
_SAID_APART = (RULE, *PARTS_OF_NAME[DATA], *PARTS_OF_NAME[MODEL], "lr", "mode.error_at")
_SOURCES = {
    "tuned": "was tuned in advance by fa-runner's authors, on the validation set",
    "published": "was borrowed from the published protocol",
    "borrowed": "was borrowed from another setting, and not tuned for this one",
    "given": "was set by hand",
    None: "has an origin that was not recorded",
}
_LOG = " on a log scale"
_MOST_CHOSEN = 4  # values of a tuned key that are given one by one
_MOST_NAMED = 3  # rows that are listed, where a shorter phrase would do

Texts = Mapping[Group, str]


def protocol(comparison: Comparison, shown: Sequence[str], with_rates: bool = True) -> str:
    """`shown` are the keys whose values the table itself has."""
    sentences = [*_data(comparison), *_origins(comparison), _projections(comparison)]
    sentences += [_parts(comparison), _pipelines(comparison)]
    sentences += _settings(comparison, shown)
    if with_rates:
        sentences += [
            _epoch(comparison),
            *_rates(comparison, shown),
            *_choices(comparison),
            *_edges(comparison),
        ]
    sentences.append(f"All else is at the defaults of fa-runner {fa_runner.__version__}.")
    return " ".join(filter(None, sentences))


def who(comparison: Comparison, groups: Sequence[Group]) -> str:
    """Such as "FA and DFA", or "MNIST": these rows, in as few words as tell them from the rest."""
    keys = _deciding_keys(comparison, lambda group: str(group in groups))
    return _named_by(comparison, groups, keys)


def _deciding_keys(comparison: Comparison, text: Callable[[Group], str]) -> list[str]:
    """The fewest of the table's keys from which each row's text follows."""
    task = varied(comparison.task_keys, comparison.groups)
    every = [RULE, *task, *comparison.other_keys]
    texts = {group: text(group) for group in comparison.groups}
    # A row cannot be named by an option that it lacks.
    shared = [key for key in every if not any(group.ignores(key) for group in texts)]
    for count in (1, 2, 3):
        for keys in itertools.combinations(shared, count):
            pairs = {(place_of(group, keys), own) for group, own in texts.items()}
            if len(pairs) == len({place for place, _ in pairs}):
                return list(keys)
    return every


def _named_by(comparison: Comparison, groups: Sequence[Group], keys: list[str]) -> str:
    names = comparison.names
    (first, *rest) = keys
    parts = []
    for alike in grouped(groups, lambda group: names.of(group, rest)):
        subjects = listed(names.setting(group, first) for group in alike)
        where = names.of(alike[0], rest)
        parts.append(f"{subjects} ({where})" if where else subjects)
    return listed(parts)


def _by_rows(comparison: Comparison, texts: Texts, others: str | None = None) -> str:
    """Such as "AdamW for Kolen–Pollack; Adam for the others".

    Where not all rows have a text, `others` may stand for a long list of those that do.
    """
    *rarer, commonest = sorted(grouped(texts, texts.__getitem__), key=len)
    is_everyone = all(group in texts for group in comparison.groups if not group.is_untrained)
    if is_everyone and not rarer:
        return texts[commonest[0]]
    keys = _deciding_keys(comparison, lambda group: texts.get(group, ""))
    parts = [f"{texts[alike[0]]} for {_named_by(comparison, alike, keys)}" for alike in rarer]
    count = len({place_of(group, keys) for group in commonest})
    if is_everyone and count > 1:
        is_left_out = any(group not in texts for group in comparison.groups)
        last = "the other trained rows" if is_left_out else "the others"
    elif others and count > _MOST_NAMED:
        last = f"{'the other' if rarer else 'all'} {others}"
    else:
        last = _named_by(comparison, commonest, keys)
    return "; ".join([*parts, f"{texts[commonest[0]]} for {last}"])


def _data(comparison: Comparison) -> list[str]:
    """Where each data set comes from, and the sizes of its splits."""
    subjects: dict[str, list[str]] = {}  # by the sizes, which runs of 0.2.0 and before lack
    for alike in grouped(comparison.groups, lambda group: place_of(group, [DATA])):
        name = comparison.names.value(alike[0], DATA)
        source = value_in_words("", alike[0].runs[0].result["data"]["source"])
        is_renamed = comparison.names.new_name(alike[0], DATA)
        subject = (
            name if is_renamed or name.startswith(PurePath(source).stem) else f"{name} ({source})"
        )
        versions = grouped(filter(_sizes, alike), _sizes)
        for same in versions or [alike]:
            which = f", for {who(comparison, same)}" if len(versions) > 1 else ""
            subjects.setdefault(_sizes(same[0]), []).append(subject + which)
    return [
        f"{listed(names)}: {sizes}." if sizes else f"Data: {listed(names)}."
        for sizes, names in subjects.items()
    ]


def _epoch(comparison: Comparison) -> str:
    """Which epoch's score is reported."""
    trained = [g for g in comparison.groups if g.finished and g.settings.get("epochs")]
    validated = [group for group in trained if group.score("val")]
    if not validated:
        return "Scores are those of the last epoch." if trained else ""
    rest = "" if len(validated) == len(trained) else ", or of the last without a validation set"
    return f"Scores are those of the best epoch on validation{rest}."


def _sizes(group: Group) -> str:
    """Whole groups of samples make a validation split's size depend on the seed."""
    recorded = [run.result["data"] for run in group.runs if run.result["data"].get("sizes")]
    if not recorded:
        return ""
    parts = []
    for split, name in (("train", "training"), ("val", "validation"), ("test", "test")):
        counts = [data["sizes"][split] for data in recorded]
        ends = dict.fromkeys(f"{count:,}" for count in (min(counts), max(counts)))
        parts.append(f"{' to '.join(ends) if max(counts) else 'no'} {name}")
    return f"{listed(parts)} {recorded[0]['unit']}"


def _settings(comparison: Comparison, shown: Sequence[str]) -> list[str]:
    names = comparison.names
    groups = comparison.groups
    keys = dict.fromkeys([*_ALWAYS, *(key for g in groups for key in g.facts), "mode.seed"])
    shared = []
    sentences = []
    for key in keys:
        if key in (*shown, *_SAID_APART, *comparison.tuned):
            continue
        texts = _values_to_name(comparison, key)
        if not texts:
            continue
        if key == "mode.inner":
            sentences += _inner_rules(comparison, texts)
            continue
        is_option = key.count(".") == 1 and key.partition(".")[0] in GROUPS
        values = _by_rows(comparison, texts, "rows that it applies to" if is_option else None)
        if values in texts.values() and key != "output_lr":
            shared.append(names.phrase(key, values))
        else:
            sentences.append(f"{capitalised(names.key(key))}: {values}.")
    if shared:
        is_mixed = len({group.is_untrained for group in groups}) > 1
        rows = "trained rows" if is_mixed else "rows"
        sentences.insert(0, f"All {rows} have {listed(shared)}.")
    return sentences


def _inner_rules(comparison: Comparison, texts: Texts) -> list[str]:
    in_parts = [group for group in texts if group.settings.get("mode.parts")]
    said = in_parts if len({texts[group] for group in in_parts}) == 1 else []  # by _parts
    inner, *others = set(texts.values())
    if not others and len({group.mode for group in texts if group not in said}) > _MOST_NAMED:
        return [f"Layers that a rule does not reach directly learn by {inner}."]
    return [
        f"Under {who(comparison, alike)}, layers that the rule does not reach directly learn by "
        f"{texts[alike[0]]}."
        for alike in grouped((group for group in texts if group not in said), texts.__getitem__)
    ]


def _values_to_name(comparison: Comparison, key: str) -> Texts:
    """Each row's value in words, or nothing if the key needs no word."""
    groups = comparison.groups
    if key == "output_lr":  # without one, the output layer has the others' rate
        has_any = any(group.settings.get(key) for group in groups)
        trained = [group for group in groups if has_any and not group.is_untrained]
        rates = {group: group.output_rate for group in trained}
        return {g: value_in_words(key, rate) if rate else "frozen" for g, rate in rates.items()}
    if key == "mode.seed":
        own = [g for g in groups if any(seed != feedback for seed, feedback in g.seeds)]
        return {g: ", ".join(map(str, sorted({pair[1] for pair in g.seeds}))) for g in own}
    having = [group for group in groups if key in group.facts]
    if all(comparison.names.is_in_name(group, key) for group in having):
        return {}
    if key.endswith("_") or key == START:
        is_named = _is_unexplained(key, having)
    else:
        # Two rules may mean different things by an option of their own.
        is_own = key.startswith("mode.") and key.split(".")[1] not in Mode.model_fields
        peers = grouped(having, lambda group: is_own and group.mode)
        differs = any(len({group.facts[key] for group in alike}) > 1 for alike in peers)
        departs = any(key in group.departures for group in having)
        is_named = differs or departs or key in _ALWAYS
    if key == "preconditioner.name":
        is_named = any(group.facts[key] != "none" for group in having)
    return {group: comparison.names.value(group, key) for group in having if is_named}


def _is_unexplained(key: str, groups: list[Group]) -> bool:
    """Whether a digest, a revision or a class says anything that the choice's name does not."""
    owner = key.partition(".")[0]
    if key == START:
        return not follows([], key, groups)
    if owner not in (*GROUPS, "loop"):  # a loss or a metric of the user's
        return key.endswith("_target_") or not follows([f"{owner}._target_"], key, groups)
    return not follows([f"{owner}.name", "data" if owner == "dataset" else ""], key, groups)


def _rates(comparison: Comparison, shown: Sequence[str]) -> list[str]:
    """The values of the learning rate, and of all else that was chosen on the validation set."""
    sentences = []
    for key in dict.fromkeys(["lr", *comparison.tuned]):
        having = [group for group in comparison.groups if key in group.facts]
        if key in shown or key.endswith("_") or not having:
            continue
        texts = {group: comparison.names.value(group, key) for group in having}
        chosen = [row.group for row in comparison.rows if key in _chosen_keys(comparison, row)]
        values: list[Any] = [group.settings.get(key) for group in chosen]
        if len(set(values)) > _MOST_CHOSEN and all(type(it) in (int, float) for it in values):
            low, high = (value_in_words(key, end) for end in (min(values), max(values)))
            texts |= dict.fromkeys(chosen, f"from {low} to {high}")
        name = capitalised(comparison.names.key(key))
        sentences.append(f"{name}: {_by_rows(comparison, texts)}.")
    return sentences


def _chosen_keys(comparison: Comparison, row: Row) -> list[str]:
    searched = [key for search in row.searches for key in search.keys]
    on_a_grid = [key for key in comparison.tuned if varies(key, row.rivals)]
    return [key for key in dict.fromkeys([*searched, *on_a_grid]) if not key.endswith("_")]


def _choices(comparison: Comparison) -> list[str]:
    """What was chosen on the validation set, with what budget, and where other rates are from."""
    clauses: dict[str, list[Group]] = {}
    rows = [row for row in comparison.rows if not row.group.is_untrained]
    budgets = _budgets(comparison)
    for row in rows:
        keys = _chosen_keys(comparison, row)
        if keys:
            subject = listed(map(comparison.names.key, keys))
            verb = "was" if len(keys) == 1 else "were"
            budget = budgets.get(row.group) or counted(len(row.rivals), "setting")
            clause = f"the {subject} {verb} chosen on the validation set, from {budget}"
            clauses.setdefault(clause, []).append(row.group)
        if "lr" not in keys:
            clause = f"each rate {_SOURCES[rate_source(row.group.runs[0])]}"
            clauses.setdefault(clause, []).append(row.group)
    sentences = []
    for clause, groups in sorted(clauses.items(), key=lambda item: len(item[1])):
        if len(groups) == len(rows):
            sentences.append(f"{capitalised(clause)}.")
        elif len(groups) > _MOST_NAMED and _is_the_rest(clause, clauses, len(rows)):
            sentences.append(f"For the others, {clause}.")
        else:
            sentences.append(f"For {who(comparison, groups)}, {clause}.")
    if len({row.trials or len(row.rivals) for row in rows}) > 1:
        sentences.append("So the rows had unequal budgets.")
    return sentences


def _is_the_rest(clause: str, clauses: dict[str, list[Group]], rows: int) -> bool:
    """Whether it comes last, and holds for just the rows that no other clause is about."""
    sizes = sorted(map(len, clauses.values()))
    is_last = len(clauses[clause]) == sizes[-1] > sizes[-2]
    return is_last and sum(sizes) == rows


def _budgets(comparison: Comparison) -> Texts:
    """Searches of the same keys and size share one text, which has the ranges of them all."""
    budgets: dict[Group, str] = {}
    searched = (row for row in comparison.rows if row.searches)
    for alike in grouped(searched, lambda row: (row.trials, *_chosen_keys(comparison, row))):
        is_log = all(span.log for row in alike for _, span in _ranges(row))
        texts = {row.group: _spans(comparison, row, with_scale=not is_log) for row in alike}
        spans = texts[alike[0].group]
        scale = f", all{_LOG}" if len(_ranges(alike[0])) > 1 else _LOG
        if len(set(texts.values())) > 1:
            spans = _by_rows(comparison, texts, "rows among them")
            scale = f"; all{_LOG}"
        trials = counted(alike[0].trials, "trial")
        text = f"{trials} on the first seed ({spans}{scale if is_log else ''})"
        budgets |= dict.fromkeys(texts, text)
    return budgets


def _ranges(row: Row) -> list[tuple[str, Range]]:
    return [pair for search in row.searches for pair in search.ranges.items()]


def _spans(comparison: Comparison, row: Row, with_scale: bool) -> str:
    has_several = len({key for key, _ in _ranges(row)}) > 1
    texts = []
    for key, span in _ranges(row):
        name = f"{comparison.names.key(key)} " if has_several else ""
        low, high = (value_in_words("", end) for end in (span.low, span.high))
        texts.append(f"{name}{low} to {high}{_LOG if span.log and with_scale else ''}")
    return listed(texts)


def _edges(comparison: Comparison) -> list[str]:
    """Which winners may not be the best, since nothing beyond them was tried."""
    found: dict[tuple[str, str], list[Group]] = {}
    for row in comparison.rows:
        for key_and_side in extremes(row, comparison.tuned).items():
            found.setdefault(key_and_side, []).append(row.group)
    sentences = []
    for (key, side), groups in found.items():
        subject = "rate" if key == "lr" else comparison.names.key(key)
        sentences.append(f"The best {subject} was the {side} tried for {who(comparison, groups)}.")
    return sentences


def _origins(comparison: Comparison) -> list[str]:
    """Which rows owe their weights to another run, or to their publisher."""
    sentences = []
    for alike in grouped(comparison.groups, _origin):
        if origin := _origin(alike[0]):
            is_everyone = len(alike) == len(comparison.rows)
            subject = "Each row" if is_everyone else f"For {who(comparison, alike)}, each run"
            sentences.append(f"{subject} {origin}.")
    return sentences


def _origin(group: Group) -> str:
    result = group.runs[0].result
    if group.is_pretrained:
        name = PurePath(result["config"]["model"]["arch"]).name
        if base := result.get("adapter_of"):
            name = f"{PurePath(base).name} with the trained adapter '{name}'"
        return f"starts from the weights of {name} ({result['weights'][:6]})"
    if not result["config"].get("init_from"):
        return ""
    run = "another run"
    if origin := result.get("origin"):
        run = f"epoch {origin['epoch']} of another run, under {origin['mode']}"
    if result["config"]["epochs"] or group.is_untrained:
        return f"starts from {run}"
    return f"only evaluates the weights from {run}"


def _parts(comparison: Comparison) -> str:
    """Which rows leave most of their layers to the inner rule."""
    in_parts = (group for group in comparison.groups if group.settings.get("mode.parts"))
    groups = [group for group in in_parts if "mode.inner" in group.settings]
    if not groups:
        return ""
    inner = listed(comparison.names.value(group, "mode.inner") for group in groups)
    return (
        f"Under {who(comparison, groups)} the model is cut into parts, with {inner} inside each. "
        "The last part learns from the output, and the others by the rule."
    )


def _pipelines(comparison: Comparison) -> str:
    """What a pipeline changes about the table's figures, and about backprop."""
    groups = [group for group in comparison.groups if group.settings.get("parallel")]
    if not groups:
        return ""
    text = "In a pipeline, memory is that of the rank that holds most."
    if any(group.settings.get("micro_batches") for group in groups):
        text += " Backprop there follows the 1F1B schedule, with batch statistics by micro-batch."
    return text


def _projections(comparison: Comparison) -> str:
    """Which rows use the output layer's transposed weights, against their rule's definition."""
    groups = [g for g in comparison.groups if g.settings.get("mode.error_at") == "features"]
    if not groups:
        return ""
    return (
        f"Under {who(comparison, groups)} the output layer backpropagates, and the gradient at "
        "its input is projected."
    )
