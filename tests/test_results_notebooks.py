"""Every results notebook at a tiny budget. Two go through papermill, and the others' cells run in this process."""

import csv
import json
import re
import shutil
import subprocess
import sys

import papermill
import pytest
from papermill.exceptions import PapermillExecutionError

from reliamatch import ReliaMatchError, read_records
from reliamatch.experiments import CHECKOUT, SHIPPED, cells, notebooks, publish
from reliamatch.experiments.results import Results

TINY = {"BUDGET": "demo", "SEEDS": "1", "SETTINGS": "images=3200, curve_points=4", "DEVICES": "cpu"}
TARGETS = [name for name, path in cells.experiments().items() if "SEEDS" in cells.declared(path)]
OWN_FILTER = "def every_other(features, probabilities, anchors):\n    return probabilities.argmax(dim=1) % 2 == 0\n"


def run_cells(target, shipped=False, edit=("", ""), **parameters):
    """As papermill would. With `shipped`, the part that trains nothing, and else the rest."""
    namespace = {}
    for cell in json.loads(cells.source(target).read_bytes())["cells"]:
        tags = cell["metadata"].get("tags", ())
        if shipped and "parameters" in tags:
            break
        if cell["cell_type"] == "code" and (shipped or "shipped" not in tags):
            exec("".join(cell["source"]).replace(*edit), namespace)
            if "parameters" in tags:
                namespace |= parameters
    return namespace


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """Shared, as a user's folder is, so that tables share their runs."""
    return tmp_path_factory.mktemp("results")


@pytest.mark.parametrize("target", [*TARGETS, "tune"])
def test_papermill_and_make_know_every_parameter(target):
    declared = cells.declared(cells.source(target))
    assert list(papermill.inspect_notebook(str(cells.source(target)))) == [*declared, "_declared"]
    forwarded = re.search(r"^FROM_ENVIRONMENT := (.*?)[^\\]$", (CHECKOUT / "Makefile").read_text(), re.M | re.S)[0]
    assert set(declared) <= set(forwarded.split())


def test_the_demo_plans_trains_and_ends_with_the_table_and_its_figure(out):
    assigned = [f"-p{name}={value}" for name, value in (TINY | {"OUT": out}).items()]
    printed = subprocess.check_output([sys.executable, "-m", "reliamatch", "demo", *assigned], cwd=out, text=True)
    assert printed.startswith("Budget demo:")
    assert printed.index("to train") < printed.index("Labeled images only")
    assert (out / printed.splitlines()[-1].removeprefix("Saved ")).samefile(out / "demo" / "table1.png")
    executed = (out / "demo" / "02_table1.ipynb").read_text()
    assert "image/png" in executed
    assert not any(str(path) in executed for path in (out, CHECKOUT, sys.prefix))
    assert len(rows(out / "results.csv")) == len(read_records(out))


@pytest.mark.parametrize("target", sorted(set(TARGETS) - {"table1", "ablation"}))
def test_a_notebook_measures_every_row(target, out):
    run_cells(target, **TINY, OUT=str(out))
    assert {row["seeds"] for row in rows(out / "demo" / f"{target}.csv")} == {"1"}
    assert all((out / "demo" / f"{target}.{suffix}").stat().st_size for suffix in ("md", "tex", "png"))


def test_the_ablation_notebook_takes_a_switch_and_a_filter_from_a_file(out):
    (out / "mine.py").write_text(OWN_FILTER)
    ran = run_cells("ablation", **TINY, OUT=str(out), FEATURE_FILTER="no", FILTERS=f"{out / 'mine.py'}:every_other")
    changed = rows(out / "demo" / f"{ran['name']}.csv")[1]
    assert changed["row"].startswith("feature_filter=false, custom_filters=every_other:") and changed["change"]
    removals = ran["removals"](ran["mine"]).loc[("digits", changed["row"])]
    assert removals.index.tolist() == ["pool", "confidence", "every_other"]


def test_an_ablation_on_validation_data_leaves_the_test_set_alone(tmp_path):
    ran = run_cells("ablation", **TINY, OUT=str(tmp_path), TAU0=0.5, CONFIDENCE_CONTROL=False, SCORE="validation")
    assert [found.test_error for found in read_records(tmp_path)] == [None] * 3
    page = (tmp_path / "demo" / f"{ran['name']}.md").read_text(encoding="utf-8")
    assert page.startswith("# Validation error") and f"{ran['mine'].validation_error[1]:.2f}" in page


def test_the_tuning_notebook_gives_the_labels_alone_as_many_trials(tmp_path):
    run_cells("tune", BUDGET="demo", SETTINGS="images=3200", OUT=str(tmp_path), TRIALS=2, METHODS="pi-model")
    assert [row["Method"] for row in rows(tmp_path / "demo" / "tune.csv")] == ["Π model"] * 2 + [
        "Labeled images only"
    ] * 2


def test_one_more_line_in_a_cell_is_one_more_row_of_table3(out):
    edit = "VARIANTS = {", 'VARIANTS = {"Lower threshold": {"tau0": 0.8},'
    run_cells("table3", edit=edit, **TINY, OUT=str(out))
    assert {row["row"]: row["seeds"] for row in rows(out / "demo" / "table3.csv")}["Lower threshold"] == "1"


@pytest.mark.parametrize("target", TARGETS)
def test_a_notebook_draws_with_no_run_finished_and_with_no_shipped_record(target, tmp_path, monkeypatch):
    monkeypatch.setattr("reliamatch.experiments.results.shipped", lambda: Results([]))
    assert not run_cells(target, shipped=True)["shipped"].test_error.count()
    run_cells(target, **TINY, OUT=str(tmp_path), TIME_LIMIT=1e-9)
    tables = [table.read_text(encoding="utf-8") for table in tmp_path.glob("demo/*.md")]
    assert ["not run" in table for table in tables] == [True] * (2 if target == "filters" else 1)


def test_the_shipped_tables_notebooks_and_readme_agree_with_the_shipped_records(tmp_path):
    folder = tmp_path / SHIPPED.name
    shutil.copytree(SHIPPED, folder, ignore=shutil.ignore_patterns("local"))
    shutil.copy(CHECKOUT / "README.md", tmp_path)
    changed = [path.name for path in publish.redraw(folder) if path.suffix != ".png"]  # pixels depend on versions
    assert changed == [], "run `make tables`"
    for name in set(TARGETS) & {path.stem for path in SHIPPED.glob("*.md")}:
        outputs = [
            out for cell in json.loads(cells.source(name).read_bytes())["cells"] for out in cell.get("outputs", ())
        ]
        table = (SHIPPED / f"{name}.md").read_text(encoding="utf-8").partition("\n\n")[2].strip()
        assert any(table in "".join(output["data"].get("text/markdown", "")) for output in outputs)


def test_plain_papermill_stops_at_a_misspelt_parameter(tmp_path):
    parameters = TINY | {"OUT": str(tmp_path), "FEATURE_FILTR": "false"}
    with pytest.raises(PapermillExecutionError, match="Did you mean 'FEATURE_FILTER'"):
        papermill.execute_notebook(str(cells.source("ablation")), None, parameters, progress_bar=False)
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
