"""Frames, tables and verdicts, on made-up records."""

import csv
import io

import pandas as pd
import pytest
from made_up import STAGES, record

from reliamatch import recipe
from reliamatch.controls import control
from reliamatch.experiments import claims, frames
from reliamatch.experiments.parameters import Parameters
from reliamatch.experiments.results import Results
from reliamatch.experiments.table import ROW, Table, change, spread, timed
from reliamatch.experiments.targets import load

FULL = recipe("reliamatch", "paper")


def seeds(settings, errors, **fields):
    return [record(settings.replace(seed=seed), error, **fields) for seed, error in enumerate(errors)]


def runs_in(target, records, **asked):
    listed = [load(target).rows(Parameters(budget=budget, datasets="cifar10", **asked)) for budget in frames.EVIDENCE]
    return frames.of([row for rows in listed for row in rows], Results(records))


def judged(target, records, **asked):
    return list(load(target, "claims").claims(runs_in(target, records, **asked)))


def table_of(rows, records):
    runs = frames.of(rows, Results(records))
    cells = runs.groupby(ROW, sort=False).agg({"test_error": spread, "control_error": spread})
    return Table("Errors", cells, runs, best="test_error")


def test_a_row_has_its_seeds_its_control_on_those_seeds_or_says_not_run():
    rows = [("Ours", FULL), ("Again", FULL.replace(seed=1)), ("Plus", recipe("reliamatch-plus", "paper"))]
    table = table_of(rows, seeds(FULL, [6, 7, 8]) + seeds(control(FULL), [10, 12, 14, 99]))
    assert table.cells.to_numpy().tolist() == [["Ours", "7.00 ± 1.00", "12.00 ± 2.00"], ["Plus", "not run", "not run"]]
    assert (
        table.caption
        == "CIFAR-10, 4,000 labels. Budget paper: WRN-28-2, 110 M images a run, 3 seeds on a CPU (abacus, float32)."
    )
    fewer = table_of(rows, seeds(FULL, [6, 7, 8]) + seeds(control(FULL), [10]))
    assert fewer.cells.control_error[0] == "10.00 (1 of 3 seeds)"
    assert "departs from the paper's recipe in network" in table_of([("Ours", recipe(budget="cpu"))], []).caption


def test_rows_are_compared_on_the_seeds_that_they_share_at_each_budget():
    other, short = FULL.replace(feature_filter=False), recipe("reliamatch", "short")
    rows = [("Ours", FULL), ("Other", other), ("Not run", FULL.replace(tau0=0.8)), ("Ours", short)]
    runs = frames.of(rows, Results(seeds(FULL, [1, 2, 3]) + seeds(other, [4, 5]) + seeds(short, [6, 7, 8])))
    assert runs[frames.shared_seeds(runs)].test_error.fillna(0).tolist() == [1, 2, 4, 5, 0, 6, 7, 8]


def test_a_row_that_one_budget_lacks_is_named_or_counted(monkeypatch):
    def rows(asked):
        return [(f"Row {n}", asked.recipe("reliamatch", "cifar10", tau0=n / 10)) for n in range(1, 6)]

    short, cpu = ([record(run, 9.0) for _, run in rows(Parameters(budget=name))] for name in ("short", "cpu"))
    for have, said in (5, []), (3, ['"Row 4" and "Row 5".']), (1, ["the other 4 rows."]), (0, []):
        monkeypatch.setattr("reliamatch.experiments.results.shipped", lambda have=have: Results(short[:have] + cpu))
        runs = frames.shipped(rows)
        assert len(runs) == runs.test_error.count() == 5 + have
        assert runs.attrs["remarks"][:-1] == [f"Not run at short: {text}" for text in said]


def test_stale_tuning_and_edited_records_fill_no_cell():
    stopped_short = record(FULL, 1.0)
    stopped_short.rounds[-1].stages = STAGES
    changed = [record(FULL.replace(learning_rate=7), 1.0), record(FULL.replace(edited_code="method:0"), 1.0)]
    records = [record(FULL, 1.0, algorithm=0), record(FULL, None), stopped_short, *changed]
    assert table_of([("Ours", FULL)], records).cells.test_error[0] == "not run"


@pytest.mark.parametrize("other", [{"labels": 250}, {"data_digest": "0123"}, {"image_size": 28}, {"pretrained": True}])
def test_a_published_value_belongs_to_the_papers_task(other):
    runs = frames.of([("Ours", FULL), ("Other", FULL.replace(**other))], Results([]))
    assert claims.quoted(runs, load("table1").PAPER).tolist() == ["5.86 ± 0.12", "-"]


def test_the_copy_of_svhn_needs_no_data_and_fills_no_cell_of_the_papers(monkeypatch):
    copy = recipe(budget="cpu", dataset="svhn", backbone="small_cnn", image_size=28)
    copy = copy.replace(dataset="SVHN", data_digest="0123")
    records = seeds(copy, [6, 7]) + seeds(control(copy), [10, 12]) + seeds(copy.replace(learning_rate=7), [1])
    monkeypatch.setattr("reliamatch.experiments.results.shipped", lambda: Results(records))
    notebook = load("table1", "claims")
    runs = notebook.svhn_28()
    assert set(runs.data) == {"SVHN at 28 pixels, 1,000 labels"}
    assert runs[["test_error", "control_error"]].to_numpy().tolist() == [[6, 10], [7, 12]]
    assert set(claims.quoted(runs, notebook.PAPER)) == {"-"}
    assert not frames.shipped(notebook.rows).test_error.count()


def test_times_are_not_averaged_over_devices_or_taken_from_a_shared_one():
    on = [("A100", 10, False), ("A100", 20, False), ("A100", 900, True), ("H100", 40, False), ("T4", 5, True)]
    records = [
        record(FULL.replace(seed=seed), 6.0, device, seconds, shared_device=shared)
        for seed, (device, seconds, shared) in enumerate(on)
    ]
    runs = frames.of([("Ours", FULL)], Results(records))
    assert [timed(runs), timed(runs[:3]), timed(runs[4:])] == ["15 s on A100; 40 s on H100", "15 s", "not timed"]
    (details,) = csv.DictReader(io.StringIO(table_of([("Ours", FULL)], records).files("t")["t.csv"]))
    assert (details["seconds"], details["device"], details["seeds"]) == ("", "A100; H100; T4", "5")


def test_changes_are_paired_by_seed():
    runs = runs_in("table3", seeds(FULL, [10, 20, 30, 40]) + seeds(FULL.replace(feature_filter=False), [11, 22, 33]))
    # The differences are 1, 2 and 3, and Student's t for two degrees of freedom is 4.303.
    assert (
        change(frames.against(runs, "ReliaMatch")[runs.row == "Without feature filtering"]) == "+2.00 (-0.48 to +4.48)"
    )
    admitted = frames.stages(runs).query("admitted").iloc[0]
    assert admitted[["after", "kept", "right", "precision"]].tolist() == ["confidence", 50, 47, 94]


def test_the_best_value_is_bold_and_the_latex_fits_into_a_paper():
    other = FULL.replace(tau0=0.5)
    files = table_of([("A", FULL), ("B", other)], seeds(FULL, [10, 12]) + seeds(other, [9, 9.5])).files("mine")
    assert "| B | **9.25\xa0±\xa00.35** |" in files["mine.md"] and files["mine.md"].count("**") == 2
    assert all(part in files["mine.tex"] for part in (r"\toprule", r"\label{tab:mine}", r"\textbf{9.25 $\pm$ 0.35}"))


def test_a_users_text_stays_text():
    text = "=1+1 | <b>*x*</b> \\input{a}_% $y$"
    files = Table("Title", pd.DataFrame({"Name": [text]})).files("t")
    assert list(csv.reader(io.StringIO(files["t.csv"])))[1] == [f"'{text}"]
    assert r"| =1+1 \| &lt;b>\*x\*&lt;/b> \\input{a}\_% \$y\$ |" in files["t.md"]
    assert r"\textbackslash{}input\{a\}\_\% \$y\$" in files["t.tex"]


@pytest.mark.parametrize(
    ("budget", "errors", "verdict"),
    [
        ("paper", [5.8, 5.9, 6.0], "reproduced at paper"),
        ("paper", [8.8, 8.9, 9.0], "not reproduced at paper"),
        ("paper", [5, 6, 8], "not yet tested"),
        ("paper", [5, 6, 8, 5, 8], "not reproduced at paper"),
        ("paper", [5.0, 5.0], "not yet tested"),
        ("short", [5.0, 5.1, 5.2], "reproduced at short"),
        ("short", [8.8, 8.9, 9.0], "not yet tested"),
        ("cpu", [5.0, 5.1, 5.2], "not yet tested"),
    ],
)
def test_less_compute_can_reach_a_published_error_but_not_refute_it(budget, errors, verdict):
    assert judged("table1", seeds(recipe("reliamatch", budget), errors))[0]["Verdict"] == verdict


@pytest.mark.parametrize(
    ("budget", "verdicts"),
    [("cpu", ["not yet tested"] * 3), ("short", ["reproduced at short", "not yet tested", "not reproduced at short"])],
)
def test_short_settles_a_comparison_and_cpu_gives_a_direction(budget, verdicts):
    full = recipe("reliamatch", budget)
    records = seeds(full, [20, 21, 22]) + seeds(full.replace(feature_filter=False), [25, 26.1, 27])
    records += seeds(full.replace(pseudo_label_filter=False), [19])
    records += seeds(full.replace(feature_filter=False, pseudo_label_filter=False), [20, 21, 22])
    found = judged("table3", records)[:3]
    assert [claim[f"At {budget}"].split(":")[0] for claim in found] == ["agrees", "leans against", "disagrees"]
    assert [claim["Verdict"] for claim in found] == verdicts


def test_a_ranking_is_against_the_best_rival_and_waits_for_every_one():
    records = seeds(FULL, [6, 6.1, 6.2]) + seeds(recipe("vat", "paper"), [13, 13.2, 13.1])
    records += seeds(recipe("ict", "paper"), [9, 9.2, 9.1])
    (claim,) = (c for c in judged("table1", records, methods="all") if "below it on CIFAR-10" in c["Claim"])
    assert claim["At paper"].startswith("agrees: -3.00") and claim["At paper"].endswith("against ICT")
    assert claim["Verdict"] == "not yet tested"


def test_the_filter_study_pairs_each_run_with_confidence_alone_on_its_own_seed():
    study, full = load("filters", "claims"), recipe("reliamatch", "frozen")
    rivals = seeds(full.replace(count_matched=True), [21, 32.1, 41])
    for rival in rivals:  # the filters admit 50 of 100, and 47 are right
        rival.rounds[0].stages = [STAGES[0], STAGES[-1].model_copy(update={"kept": [50], "correct": [49]})]
    runs = frames.of(study.variants(full), Results(seeds(full, [19, 30, 39]) + rivals))
    pairs = study.paired(runs).dropna(subset="change")
    assert pairs[["change", "admitted", "wrong_change"]].round(2).to_numpy().tolist() == [
        [change, 50, 4] for change in (-2, -2.1, -2)
    ]
    assert study.tally(pairs, "change") == ("1 of 1 comparisons", 0)
    assert study.tally(pairs, "wrong_change") == ("0 of 1 comparisons", 1)


def test_the_filters_are_compared_with_equally_many_images_by_confidence():
    def verdict(kept, correct):
        full = recipe("reliamatch", "cpu")
        rivals = seeds(full.replace(count_matched=True), [20, 21, 22])
        for rival in rivals:
            rival.rounds[0].stages = [STAGES[0], STAGES[-1].model_copy(update={"kept": kept, "correct": correct})]
        (claim,) = (c for c in judged("table3", seeds(full, [20, 21, 22]) + rivals) if "1 and 2" in c["Claim"])
        return claim["Verdict"]

    found = [verdict([50], [40]), verdict([50], [47]), verdict([60], [40])]  # the filters admit 50, and 47 are right
    assert found == ["reproduced at cpu", "not reproduced at cpu", "not yet tested"]
