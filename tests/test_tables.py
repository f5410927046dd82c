"""Tables, verdicts and the shipped results, on made-up records."""

import csv
import io
import re
import shutil

import pytest
from made_up import record

from reliamatch import recipe
from reliamatch.controls import control
from reliamatch.experiments import claims, publish, tables
from reliamatch.experiments.formats import Table
from reliamatch.experiments.parameters import Parameters
from reliamatch.experiments.remaining import remaining
from reliamatch.experiments.results import SHIPPED, Results
from reliamatch.experiments.sheet import Sheet
from reliamatch.experiments.targets import TARGETS, runs
from reliamatch.recipes import BUDGETS


def seeds(settings, errors, **fields):
    return [record(settings.replace(seed=seed), error, **fields) for seed, error in enumerate(errors)]


def sheet(target, records, budget="paper", **asked):
    return Sheet.of(TARGETS[target], Parameters(budget=budget, datasets="cifar10", **asked), Results(records))


def row(table, method="ReliaMatch"):
    return next(cells for cells in table.cells if cells["Method"] == method)


def test_the_papers_value_ours_and_the_control_stand_apart():
    ours = recipe("reliamatch", "paper")
    table = tables.errors_table(sheet("table1", seeds(ours, [6, 7, 8]) + seeds(control(ours), [10, 12, 14, 99])))
    columns = ["Paper", "Ours", "Seeds", "Ours - paper", "Control"]
    assert [row(table)[name] for name in columns] == ["5.86 ± 0.12", "7.00 ± 1.00", "3", "+1.14", "12.00 ± 2.00"]
    assert [row(table, "ICT")[name] for name in columns] == ["7.66 ± 0.17", "not run", "0", "-", "-"]
    assert "direction" not in table.caption
    assert "in place of the paper's WRN-28-2" in sheet("table1", [], "cpu").caption


def test_stale_and_tuning_records_fill_no_cell():
    ours = recipe("reliamatch", "paper")
    records = [record(ours, 1.0, algorithm=0), record(ours, None), record(ours.replace(learning_rate=7), 1.0)]
    assert row(tables.errors_table(sheet("table1", records)))["Ours"] == "not run"


def test_times_are_not_averaged_over_devices_or_taken_from_a_shared_one():
    on = [("A100", 10, False), ("A100", 20, False), ("A100", 900, True), ("H100", 40, False), ("T4", 5, True)]
    records = [
        record(recipe("reliamatch", "paper", seed=seed), 6.0, device, seconds, shared_device=shared)
        for seed, (device, seconds, shared) in enumerate(on)
    ]
    table = tables.errors_table(sheet("table1", records))
    assert (row(table)["Time"], row(table)["Device"]) == ("15 s; 40 s; not timed (shared)", "A100; H100; T4")
    assert next(values for values in table.values if values["method"] == "reliamatch")["seconds"] is None


def test_ablations_are_paired_by_seed():
    full = recipe("reliamatch", "paper")
    records = seeds(full, [10, 20, 30, 40]) + seeds(full.replace(feature_filter=False), [11, 22, 33])
    table3 = sheet("table3", records)
    # The differences are 1, 2 and 3, and Student's t for two degrees of freedom is 4.303.
    assert (
        row(tables.errors_table(table3), "Without feature filtering")["Row - full method"] == "+2.00 (-0.48 to +4.48)"
    )
    confidence = tables.funnel(table3).values[2]
    assert [confidence[name] for name in ("filter", "kept", "kept_precision", "removed")] == ["confidence", 50, 94, 30]
    assert confidence["removed_precision"] == pytest.approx(100 * 17 / 30)


@pytest.mark.parametrize("target", ["table1", "figure5", "curves", "compute", "ablation"])
def test_results_are_still_drawn_when_every_run_failed(target):
    empty = sheet(target, [])
    assert {cells["Ours"] for cells in tables.errors_table(empty).cells} == {"not run"}
    assert all(any(draw(empty).files().values()) for draw in publish.DRAWINGS[target])


def test_a_users_text_stays_text():
    text = "=1+1 | <b>*x*</b> \\input{a}_% $y$"
    files = Table("t", "Title", "", [{"Name": text}], [{"name": text, "change": -1.5}]).files()
    assert list(csv.reader(io.StringIO(files["t.csv"])))[1] == [f"'{text}", "-1.5"]
    assert r"| =1+1 \| &lt;b>\*x\*&lt;/b> \\input{a}\_% \$y\$ |" in files["t.md"]
    assert r"\textbackslash{}input\{a\}\_\% \$y\$" in files["t.tex"]


@pytest.mark.parametrize(
    ("budget", "errors", "verdict"),
    [
        ("paper", [5.8, 5.9, 6.0], claims.REPRODUCED),
        ("paper", [8.8, 8.9, 9.0], claims.NOT_REPRODUCED),
        ("paper", [5, 6, 8], claims.UNTESTED),
        ("paper", [5, 6, 8, 5, 8], claims.NOT_REPRODUCED),
        ("paper", [5.0, 5.0], claims.UNTESTED),
        ("short", [5.0, 5.1, 5.2], claims.UNTESTED),
        ("cpu", [25.0, 25.1, 25.2], claims.UNTESTED),
    ],
)
def test_only_the_paper_budget_gives_a_verdict(budget, errors, verdict):
    error, _ = claims.published_errors(sheet("table1", seeds(recipe("reliamatch", budget), errors), budget))
    assert error.verdict == verdict


def test_a_small_budget_gives_a_direction():
    full = recipe("reliamatch", "cpu")
    records = seeds(full, [20, 21, 22]) + seeds(full.replace(feature_filter=False), [25, 26.1, 27])
    records += seeds(full.replace(pseudo_label_filter=False), [19])
    found = claims.modules(sheet("table3", records, "cpu"))
    assert [finding.direction for finding in found] == ["agrees", "leans against", ""]
    records += seeds(full.replace(feature_filter=False, pseudo_label_filter=False), [20, 21, 22])
    assert list(claims.modules(sheet("table3", records, "cpu")))[-1].direction == "no difference"


def test_a_ranking_is_not_reproduced_before_every_rival_has_run():
    records = seeds(recipe("reliamatch", "paper"), [6, 6.1, 6.2]) + seeds(recipe("vat", "paper"), [13, 13.2, 13.1])
    (finding,) = claims.rankings(sheet("table1", records))
    assert (finding.direction, finding.verdict) == ("agrees", claims.UNTESTED)


def test_publishing_redraws_reproducibly_and_staleness_is_noticed(tmp_path):
    local, folder, readme = tmp_path / "local", tmp_path / "paper_results", tmp_path / "README.md"
    folder.mkdir()
    readme.write_text(f"before\n{publish.START}\n{publish.END}\nafter\n")
    plus = recipe("reliamatch-plus", "cpu")
    for found in seeds(plus, [17.25]) + seeds(plus.replace(momentum=0.123), [19]) + seeds(recipe(), [8]):
        found.save(local)

    assert publish.publish(local, folder, "cpu")["records added"] == 2
    assert publish.redraw(folder) == publish.out_of_date(folder) == []
    assert "17.25" in readme.read_text() and readme.read_text().endswith(f"{publish.END}\nafter\n")
    assert "| momentum=0.123 |" in (folder / "cpu" / "ablation-reliamatch-plus.md").read_text()
    listed = csv.DictReader(io.StringIO((folder / "results.csv").read_text()))
    assert [(run["changes"], run["test_error"]) for run in listed] == [("", "17.25"), ("momentum=0.123", "19")]

    shutil.rmtree(folder / "cpu" / "records")
    assert {readme.resolve(), folder / "README.md", folder / "cpu" / "table1.md"} <= set(publish.out_of_date(folder))
    publish.redraw(folder)
    assert not list((folder / "cpu").iterdir())


def test_runs_that_shared_a_device_do_not_hide_its_time():
    ours = recipe("reliamatch", "paper")
    shared = record(ours.replace(seed=1), 7.0, seconds=900, shared_device=True)
    shared.environment.threads = 1
    cells = row(tables.errors_table(sheet("table1", [record(ours, 6.0, seconds=60), shared])))
    assert [cells[name] for name in ("Seeds", "Time", "Device")] == ["2", "60 s", "cpu, 2 threads"]


def test_the_report_counts_the_runs_that_its_command_would_train(tmp_path):
    def column():
        rows = remaining(results, ("short",), tmp_path / "benchmarks.csv")
        return {cells["Runs for"]: cells["Left at short (A100)"] for cells in rows}

    results = Results(seeds(recipe("reliamatch", "short"), [8, 8], device="A100", seconds=100))
    assert column()["Table 2, and Figures 6 and 7"] == "20 of 20 runs, of unknown cost"
    (tmp_path / "benchmarks.csv").write_text('case,device,images_per_second\n"cnn13, batch 512",A100,100000\n')
    left = column()
    assert left["Table 1: ReliaMatch and its control"] == "18 of 20 runs, 30.0 min"
    assert left["Table 2, and Figures 6 and 7"] == "20 of 20 runs, 66.7 min"
    queued = runs(["report"], Parameters(budget="short"))
    assert left["All"].startswith(f"{len(queued) - 2} of {len(queued)} runs")
    assert [run.method for run in queued[:5]] == [*["reliamatch", "supervised"] * 2, "reliamatch-plus"]


def test_no_shipped_cell_is_blank():
    for page in SHIPPED.glob("README.md"), *(SHIPPED.glob(f"{budget}/*.md") for budget in BUDGETS):
        assert [path for path in page if re.search(r"\| +\|", path.read_text(encoding="utf-8"))] == []


def test_the_shipped_tables_and_the_readme_agree_with_the_shipped_records():
    assert publish.out_of_date(SHIPPED) == [], "run `make tables`"
