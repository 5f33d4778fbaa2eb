"""Runs the examples in the README, the docs and the notebooks."""

import os
import re
from pathlib import Path

import pytest

from jaxops._src import backends
from tests.support.programs import run_python

ROOT = Path(__file__).parents[1]


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if find_code_blocks(p, "python")], ids=lambda p: p.name
)
def test_page_output_matches_its_comments(page, tmp_path):
    (tmp_path / "gate.cc").write_text("".join(find_code_blocks(page, "cpp")))
    source = "\n".join(find_code_blocks(page, "python"))
    for library in {"lineax", "optax"} & set(source.split()):
        pytest.importorskip(library)
    process = run_python("-c", source, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    expected_lines = re.findall(r"^print\(.*\)  # (.*)$", source, re.MULTILINE)
    assert expected_lines
    # `in` consumes the iterator, so the lines must appear in order.
    output = iter(process.stdout.splitlines())
    for line in expected_lines:
        assert line in output, process.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\w\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_notebook_trains_through_the_handler_of_the_docs(tmp_path):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(ROOT / "notebooks/custom-operator.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    code = [cell.source.removeprefix("%%writefile gate.cc\n") + "\n" for cell in cells]
    assert code == find_code_blocks(ROOT / "docs/custom-operators.md", r"\w+")

    nbclient.execute(notebook, cwd=tmp_path)
    assert cells[-1].outputs[0].text == "[1.0, -2.0, 3.0]\n"


def run_notebook(name, directory):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=directory)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    return "".join(output.get("text", "") for output in outputs)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tour", r"\[\[ 5.  6.\]\n \[50. 60.\]\]"),
        ("mesh-graph-net", r"300 meshes: 1\nSquared error, relative to predicting 0: [1-3]?\d%"),
        ("graph-networks", r"Using a generated graph(?s:.*)GCN: [5-9]\d.*\nGAT: [3-9]\d"),
        ("poisson", r"conductivity: [12]?\d%"),
        ("finite-elements", r"Jacobi: \d{3} .*\nTwo-level: [12]\d (?s:.*)difference: True"),
        ("pruned-layer", r"0.7\d+ after pruning, 0.1\d+ after training\nDense is faster"),
        ("collectives", r"\[28\] \[6\]\nEqual to SciPy's product: True"),
    ],
)
def test_notebook_at_a_small_size(name, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXOPS_SMALL", "1")
    monkeypatch.setenv("JAXOPS_PLANETOID", str(tmp_path))
    monkeypatch.setenv("JAXOPS_PLANETOID_URL", tmp_path.as_uri())
    assert re.search(expected, output := run_notebook(name, tmp_path)), output


@pytest.mark.skipif("JAXOPS_PLANETOID" not in os.environ, reason="JAXOPS_PLANETOID is not set")
def test_gcn_and_gat_reproduce_the_published_accuracies_on_cora(tmp_path):
    matches = re.findall(r"(\w+): (.*)% .* over 10 seeds", run_notebook("graph-networks", tmp_path))
    accuracies = {name: float(accuracy) for name, accuracy in matches}
    assert accuracies == pytest.approx({"GCN": 81.5, "GAT": 83.0}, abs=1)


@pytest.mark.parametrize("backend", backends.MODULES)
def test_platform_table_lists_each_native_handler(backend):
    page = (ROOT / "docs/platforms.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| .* \| (\S+) \| (\S+) \|$", page, re.MULTILINE)
    column = {"CPU": 1, "CUDA": 2}[backend]
    # `threads` serves only `jaxops info`.
    expected = set(backends.MODULES[backend].HANDLERS) - {"threads"}
    assert {row[0] for row in rows if row[column] == "native"} == expected
