import csv
import io
import itertools
import json

import pytest
from helpers import refusal
from hypothesis import given
from hypothesis import strategies as st

from benchmark import formats, plot, results, table


@pytest.fixture
def add(tmp_path):
    """Writes a result file for each score, with seeds counted from 0."""
    numbers = itertools.count()

    def add(*scores, config=(), **changes):
        for seed, score in enumerate(scores):
            result = {"format": 1, "algorithm": "osc", "dataset": "a", "data_kind": "other"}
            result |= {"data_sha256": "1" * 64, "seed": seed, "steps": 100, "status": "finished"}
            result |= {"return": 1.0, "score": score, "data_return": 1.0, "data_score": 5.0}
            result |= {"curve": [{"step": 50, "score": 99}, {"step": 100, "score": score}]}
            result |= {"config": {"seed": seed, "lam": 0.3, **dict(config)}} | changes
            (path := tmp_path / "runs" / str(next(numbers)) / "result.json").parent.mkdir(
                parents=True
            )
            path.write_text(json.dumps(result))
        return path

    return add


def rows(tmp_path, published=False):
    (group,) = results.groups(results.read_all([tmp_path])[0])
    return table.tables(group, published)[0].rows


def test_cells_sums_and_the_datas_own_score(add, tmp_path):
    add(10, 20, 30)
    add(40, dataset="b")
    add(1, 3, algorithm="td3_bc")
    assert rows(tmp_path) == [
        ["dataset", "data", "TD3+BC", "OSC"],
        ["a", "5.0", "2.0 ± 1.4 (2)", "20.0 ± 10.0 (3)"],
        ["b", "5.0", "–", "40.0 (1)"],
        ["sum of 2", "", "–", "60.0"],
        ["IQM", "", "–", "33.3"],
    ]


def test_failed_and_unfinished_runs_are_shown_and_left_out(add, tmp_path, capsys):
    add(10, 20)
    add(90, seed=2, status="failed")
    add(90, seed=3, status="running")
    add(40, dataset="b")
    assert "1 failed" in refusal(table.main, [str(tmp_path)])
    printed = capsys.readouterr().out
    assert "15.0 ± 7.1 (2), 1 failed, 1 unfinished" in printed
    assert "sum of" not in printed


def test_the_chance_of_winning_needs_two_seeds(add, tmp_path):
    add(10, 30)
    add(5, 20, algorithm="spot")
    add(99, algorithm="td3_bc")
    (group,) = results.groups(results.read_all([tmp_path])[0])
    odds = table.tables(group, published=False)[1].rows
    assert odds[1:] == [["1. SPOT", "–", "0.25"], ["2. OSC", "0.75", "–"]]


def test_a_rerun_counts_once(add, tmp_path):
    add(90, status="failed")
    add(10, 20)
    add(10, 20, config={"out": "elsewhere", "device": "cuda"})
    assert rows(tmp_path)[1][2:] == ["15.0 ± 7.1 (2)"]


@pytest.mark.parametrize(
    "change",
    [
        {"config": {"lam": 1}},
        {"steps": 200},
        {"data_sha256": "2" * 64},
        {"config": {"env": "B-v0"}},
    ],
)
def test_different_data_settings_or_steps_are_never_pooled(change, add, tmp_path):
    add(10)
    add(20, seed=1, **change)
    assert {"10.0 (1)", "20.0 (1)"} <= {text for row in rows(tmp_path) for text in row}


def test_a_column_does_not_sum_over_different_budgets(add, tmp_path):
    add(10)
    add(20, dataset="b", steps=200)
    assert rows(tmp_path)[0][2:] == ["OSC steps=100", "OSC steps=200"]
    assert len(rows(tmp_path)) == 3


def test_seeds_with_their_own_calibrated_epsilon_are_pooled(add, tmp_path):
    for seed in 0, 1:
        add(10, seed=seed, config={"eps": seed + 0.5}, calibrated=["eps"], offline_score=2)
    assert rows(tmp_path)[1][2:] == ["2.0 → 10.0 ± 0.0 (2)"]


@pytest.mark.parametrize(
    ("kind", "quoted"), [("D4RL", True), ("stand-in", False), ("Minari", False)]
)
def test_published_scores_stand_only_beside_d4rl(kind, quoted, add, tmp_path):
    add(10, dataset="hopper-medium-expert-v2", data_kind=kind)
    assert (["OSC†", "107.0 ± 5.1"] in rows(tmp_path, published=True)) == quoted


def test_families_and_raw_returns_get_tables_of_their_own(add, tmp_path):
    for family in "own", "cloned":
        add(10, dataset=f"stand-in-{family}/hopper-medium", data_kind="stand-in")
    add(None, data_score=None)
    assert [group.title for group in results.groups(results.read_all([tmp_path])[0])] == [
        "other data, raw returns",
        "stand-in-cloned data (not D4RL)",
        "stand-in-own data (not D4RL)",
    ]


def test_names_stay_text(add, tmp_path, capsys):
    add(10, dataset="=1|<b>_$\\x{}\x1b[2J\n")
    printed = {}
    for name in "terminal", "markdown", "latex", "csv":
        table.main([str(tmp_path), "--format", name])
        printed[name] = capsys.readouterr().out
        assert "\x1b" not in printed[name]
    assert r"| =1\|\<b\>\_\$\\x{}\\x1b\[2J\\n |" in printed["markdown"]
    assert r"=1\textbar{}\textless{}b\textgreater{}\_\$\textbackslash{}x\{\}" in printed["latex"]
    (record,) = csv.DictReader(io.StringIO(printed["csv"]))
    assert (record["dataset"][:3], record["mean"], record["sd"]) == ("'=1", "10.0", "")


@given(st.text())
def test_any_name_keeps_a_table_in_shape(name):
    assert len(formats.terminal(formats.Table("", [[name, "x"]])).split("\n")) == 4
    ((first, second),) = csv.reader(io.StringIO(formats.comma_separated([[name, -1.5]])))
    assert second == "-1.5"
    assert not first.lstrip().startswith(("=", "+", "-", "@"))


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', '{"format": 1}', '{"score": NaN}'])
def test_an_unreadable_file_is_named_and_the_rest_are_shown(text, add, tmp_path, capsys):
    add(10)
    (broken := add(20, seed=1)).write_text(text)
    assert str(broken) in refusal(table.main, [str(tmp_path)])
    assert "10.0 (1)" in capsys.readouterr().out


def test_an_empty_folder_is_an_error(tmp_path):
    assert "no result.json" in refusal(table.main, [str(tmp_path)])


def test_the_committed_results_make_a_table(capsys):
    table.main([])
    assert "stand-in-own/pendulum" in capsys.readouterr().out


def test_the_figures_show_the_runs_numbers(add, tmp_path):
    for lam in 1, 0.1, 10:
        add(lam, lam + 2, config={"lam": lam})
    for penalty, score in ("osc", 50), ("spot", 30):
        add(score, algorithm="spot", config={"penalty": penalty, "estimator": "diffusion"})
    cells = list(results.groups(results.read_all([tmp_path])[0])[0].cells.values())
    assert plot.sweeps(cells).axes[0].lines[0].get_ydata().tolist() == [1.1, 2, 11]
    assert [bar.get_width() for bar in plot.ablation(cells).axes[0].patches] == [-20]
    add(1, dataset="$\\broken{$")
    plot.main([str(tmp_path), "--out", str(tmp_path / "figures")])
    assert len(list((tmp_path / "figures").glob("*.png"))) == 3
