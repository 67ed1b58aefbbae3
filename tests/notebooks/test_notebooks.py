"""Each notebook runs from top to bottom, and shows what its text says.

`python -m tests.notebooks.test_notebooks [NOTEBOOK...]` stores fresh outputs in them.
"""

import re
import sys
import tempfile
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from traitlets.config import Config

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
# In this order, among the outputs of each.
EXPECTED = {
    "quick_start": [
        r"Order\(customer='Ann", r"Raj.*=0.0\d forced=True", "complete", "closed", "BudgetTooSmall",
        r"choice: The Hague\n\S+ Oslo", r"Order\(",
    ],
    "failures_and_fixes": [
        "49153 ids", "IndexError", "Paris",
        "ValueError", r"'\d{4}'",
        r"[1-9]\d* of 200", r"\n0 of 200",
        "Error: ", "Remedy: Call cg.kernels.guard", "Same as before Liger: True", "Patched: ",
        "same device", r"'\d{4}'",
        "same device", r"'\d{4}'",
    ],
    "reviewed_table": [
        "60 documents", r"All +\d+ +\d\.\d\d \(", "chosen, ", "holds|held-out|flagged", "review\\n",
    ],
    "look_inside": ["complete: ", "complete: ", r"steered +\d", "closed: ", "<Figure", "<Figure"],
}  # fmt: skip


def execute(path):
    notebook = nbformat.read(path, as_version=4)
    # Over files, so that the kernel opens no port for its messages.
    with tempfile.TemporaryDirectory() as folder:
        config = Config(KernelManager={"transport": "ipc", "ip": f"{folder}/kernel"})
        resources = {"metadata": {"path": str(path.parent)}}
        options = {"timeout": 1200, "record_timing": False, "coalesce_streams": True}
        return NotebookClient(notebook, config=config, resources=resources, **options).execute()


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def check(path, notebook):
    text = "\n".join(one.get("text") or one.data["text/plain"] for one in outputs(notebook))
    start = 0
    for pattern in EXPECTED[path.stem]:
        match = re.compile(pattern).search(text, start)
        assert match, f"{pattern!r} is missing from:\n{text[start:]}"
        start = match.end()
    return text


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs(path):
    check(path, execute(path))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_stored_outputs_are_whole_and_hold_no_local_path(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not re.search(r"(?<![\w.<])/\w+/|site-packages", check(path, notebook))


if __name__ == "__main__":
    for path in [*map(Path, sys.argv[1:])] or NOTEBOOKS:
        notebook = execute(path)
        # Libraries' warnings and progress bars name local paths.
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = [one for one in cell.outputs if one.get("name") != "stderr"]
        nbformat.write(notebook, path)
