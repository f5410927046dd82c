"""Every results notebook at a tiny budget. Two go through papermill, and the others' cells run in this process."""

import csv
import json
import re
import subprocess
import sys

import papermill
import pytest
from papermill.exceptions import PapermillExecutionError

from reliamatch import ReliaMatchError, read_records
from reliamatch.experiments import notebooks
from reliamatch.experiments.results import CHECKOUT
from reliamatch.experiments.targets import TARGETS

TINY = {"BUDGET": "demo", "SEEDS": "1", "SETTINGS": "images=3200, curve_points=4", "DEVICES": "cpu"}
OWN_FILTER = "def every_other(features, probabilities, anchors):\n    return probabilities.argmax(dim=1) % 2 == 0\n"


def cells_of(target):
    return json.loads(notebooks.source(target).read_text())["cells"]


def run_cells(target, **parameters):
    namespace = {}
    for cell in cells_of(target):
        if cell["cell_type"] == "code":
            assert not cell["outputs"]
            exec("".join(cell["source"]), namespace)
            if "parameters" in cell["metadata"].get("tags", ()):
                assert set(parameters) <= set(namespace)
                namespace |= parameters


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """Shared, as a user's folder is, so that tables share their runs."""
    return tmp_path_factory.mktemp("results")


def test_each_target_has_a_notebook_whose_parameters_papermill_can_read():
    assert set(notebooks.TARGETS) == set(TARGETS)
    for target in TARGETS:
        parameters = next(cell for cell in cells_of(target) if cell["metadata"].get("tags"))
        declared = re.findall(r"^(\w+) = ", "".join(parameters["source"]), re.MULTILINE)
        assert list(papermill.inspect_notebook(str(notebooks.source(target)))) == declared
        assert set(declared) <= set(re.findall(r"\w+", (CHECKOUT / "Makefile").read_text()))


def test_the_demo_plans_trains_and_ends_with_the_table_and_its_figure(out):
    assigned = [f"-p{name}={value}" for name, value in (TINY | {"OUT": out}).items()]
    printed = subprocess.check_output([sys.executable, "-m", "reliamatch", "demo", *assigned], cwd=out, text=True)
    assert printed.startswith("Budget demo:")
    assert printed.index("to train") < printed.index("Labeled images only")
    assert (out / printed.splitlines()[-1].removeprefix("Figure: ")).samefile(out / "demo" / "table1.png")
    executed = (out / "demo" / "02_table1.ipynb").read_text()
    assert "image/png" in executed
    assert not any(str(path) in executed for path in (out, CHECKOUT, sys.prefix))
    assert len(rows(out / "results.csv")) == len(read_records(out))


@pytest.mark.parametrize("target", sorted(set(TARGETS) - {"table1", "ablation"}))
def test_a_notebook_measures_every_row(target, out):
    run_cells(target, **TINY, OUT=str(out))
    assert {row["status"] for row in rows(out / "demo" / f"{target}.csv")} == {"measured"}
    assert all((out / "demo" / f"{target}.{suffix}").stat().st_size for suffix in ("md", "tex", "png"))


def test_the_ablation_notebook_takes_a_switch_and_a_filter_from_a_file(out):
    (out / "mine.py").write_text(OWN_FILTER)
    run_cells("ablation", **TINY, OUT=str(out), FEATURE_FILTER="no", FILTERS=f"{out / 'mine.py'}:every_other")
    changed = rows(out / "demo" / "ablation.csv")[1]
    assert changed["row"].startswith("feature_filter=false, custom_filters=every_other:") and changed["against_full"]
    funnel = [row for row in rows(out / "demo" / "ablation-funnel.csv") if row["variant"] == changed["row"]]
    assert [row["filter"] for row in funnel[:3]] == ["pool", "confidence", "every_other"]


def test_plain_papermill_stops_at_a_misspelt_parameter(tmp_path):
    parameters = TINY | {"OUT": str(tmp_path), "FEATURE_FILTR": "false"}
    with pytest.raises(PapermillExecutionError, match="Did you mean 'FEATURE_FILTER'"):
        papermill.execute_notebook(str(notebooks.source("ablation")), None, parameters, progress_bar=False)
    assert not list(tmp_path.iterdir())


def test_a_table_refuses_an_ablations_switch():
    with pytest.raises(ReliaMatchError, match="Unknown parameter 'FEATURE_FILTER'"):
        notebooks.execute_all(["paper"], {"FEATURE_FILTER": "false"})


def test_the_own_filter_of_the_docs_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs" / "ablations.md").read_text(), re.DOTALL):
        exec(block, namespace)
    tried = namespace["saved"].funnel([namespace["clear_margin"]])
    in_the_loop = {stage.name: sum(stage.kept) for stage in namespace["record"].rounds[0].stages}
    assert tried["kept"].to_dict() == in_the_loop and list(in_the_loop)[-1] == "clear_margin"
