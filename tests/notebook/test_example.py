"""examples/compare.ipynb, in a real kernel."""

import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
from commands import read_results
from nbclient import NotebookClient

EXAMPLE = Path(__file__).parents[2] / "examples" / "compare.ipynb"
COMMAND = (
    *("-m", "--config-dir", "conf", "mode=BP,DFA,ClippedDFA", "seed=0,1,2", "lr=search"),
    *("model=custom", "model._target_=from_notebook.Net", "epochs=10", "batch_size=64"),
    *("dataset=npz", "dataset.path=spiral.npz", "device=auto"),
)


class Client(NotebookClient):
    """Also keeps what was shown only for a while."""

    def __init__(self, notebook):
        super().__init__(notebook, timeout=300, resources={"metadata": {"path": "."}})
        self.updates = []

    def process_message(self, message, *place):
        if message["msg_type"] == "update_display_data":
            self.updates.append(message["content"]["data"].get("text/html", ""))
        return super().process_message(message, *place)


def run_in_new_kernel():
    client = Client(nbformat.read(EXAMPLE, as_version=4))
    notebook = client.execute()
    return client.updates, [it for cell in notebook.cells for it in cell.get("outputs", ())]


def source_tagged(tag):
    cells = nbformat.read(EXAMPLE, as_version=4).cells
    return "\n".join(cell.source for cell in cells if tag in cell.metadata.get("tags", ()))


def scores(results):
    return {(it["mode"], it["seed"], it["lr"]): it["test_loss"] for it in results}


@pytest.mark.zoo
def test_it_scores_as_fa_run_does_and_a_new_kernel_skips_its_runs(fa_run, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    updates, outputs = run_in_new_kernel()
    assert any("<progress" in html and "epoch" in html for html in updates)
    shown = [output.data for output in outputs if output.output_type == "execute_result"]
    assert "ClippedDFA</td>" in shown[0]["text/html"]
    assert "image/png" in shown[1]
    assert not any("\x1b" in output.get("text", "") for output in outputs)
    assert not any("IProgress" in output.get("text", "") for output in outputs)
    results = read_results("outputs/spiral")

    _, outputs = run_in_new_kernel()
    printed = "".join(output.get("text", "") for output in outputs)
    assert f"Skipped {len(results)} of {len(results)} runs" in printed
    assert read_results("outputs/spiral") == results

    Path("conf/mode").mkdir(parents=True)
    Path("conf/mode/ClippedDFA.yaml").write_text("_target_: from_notebook.ClippedDFA")
    Path("conf/from_notebook.py").write_text(source_tagged("code"))
    scope = {}
    exec(source_tagged("code") + "\n" + source_tagged("data"), scope)
    np.savez("spiral.npz", x=scope["x"], y=scope["y"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert scores(fa_run(*COMMAND).results) == scores(results)
