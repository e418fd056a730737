import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
README = (ROOT / "README.md").read_text(encoding="utf-8")
LINK = r"\]\((?!http)([^)#]*)#?([^)]*)\)"
FIGURE = r"\d+\.\d+×?|\d+(?= MB)"


def without_code(text):
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def sections_of(page):
    """By anchor, each up to the next heading."""
    _, *parts = re.split(r"^#+ (.*)", without_code(page.read_text("utf-8")), flags=re.MULTILINE)
    anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in parts[::2]]
    return dict(zip(anchors, parts[1::2], strict=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_examples_run_and_the_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    if page.name != "walkthrough.md":  # whose code is files, and has a test of its own
        for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(code, {})
    for target, anchor in re.findall(LINK, without_code(text)):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not anchor or anchor in sections_of(linked)


def cell(section, row, column):
    """The first number in a cell of the section's first table that has this row and column."""
    for table in re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE):
        head, _, *rows = (re.split(r" *\| *", line)[1:-1] for line in table.splitlines())
        for cells in rows:
            if cells[0].startswith(row) and column in head:
                return re.search(FIGURE + r"|\d+", cells[head.index(column)])[0]
    raise LookupError(f"No table has {row} under {column}.")


# For each section that the README quotes: the cells of its figures, in the README's order.
QUOTED = {
    "every-rule-on-one-network": [("DFA", "MNIST"), ("BP", "MNIST")],
    "the-residual-mlp": [(rule, "32") for rule in ("DFA", "BP", "AugLocal", "PCALM")],
    "resnet-32-in-four-parts": [
        ("BP", "test %"),
        ("BP, checkpointed", "step MB"),
        ("AugLocal", "test %"),
        ("AugLocal", "step MB"),
    ],
    "measurements": [
        ("A `drtp_mnist` epoch", "Speed"),
        ("A `pc_mnist` epoch", "Speed"),
        ("A BP step of DistilBERT", "Speed"),
        ("The command for 16 runs", "Speed"),
    ],
}


def test_each_figure_in_the_readme_is_the_one_in_the_table_that_it_links_to():
    prose = re.sub(r"Python 3\.\d+|PyTorch, 2\.\d+|Apache-2\.0", "", without_code(README))
    quoting = [item for item in re.split(r"\n\n|\n- ", prose) if re.search(FIGURE, item)]
    assert len(quoting) == len(QUOTED)
    for item in quoting:
        ((page, anchor),) = re.findall(LINK, item)
        section = sections_of(ROOT / page)[anchor]
        assert re.findall(FIGURE, item) == [cell(section, *place) for place in QUOTED[anchor]]


@pytest.mark.zoo
def test_the_readmes_comparison_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    (code,) = re.findall(r"```py\n(.*?)```", README, re.DOTALL)
    exec(code, names := {"__name__": "__main__"})
    table = names["found"].table
    assert list(table["mode"]) == ["BP", "DFA", "local"]
    assert table["test_accuracy"].min() > 90
