"""The tutorials and the manual's examples run."""

import pathlib
import re

import nbclient
import nbformat
import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


def headlines(notebook):
    """The errors, warnings and notes of each cell, and whether it gave a result."""
    found = []
    for cell in notebook.cells:
        outputs = cell.get("outputs", [])
        text = "\n".join(output.get("data", {}).get("text/plain", "") for output in outputs)
        kinds = {output.output_type for output in outputs} & {"error", "execute_result"}
        found.append((re.findall(r"^(?:error|warning): .*", text, re.MULTILINE), kinds))
    return found


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_gives_what_it_shows(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, 4)
    saved = headlines(notebook)
    nbclient.NotebookClient(notebook, timeout=600).execute()
    assert headlines(notebook) == saved


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples_run(nb, page):
    for example in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        assert nb.attempt(example).success, nb.printed
