import importlib
import json
import shlex
from pathlib import Path

import pytest
from helpers import TINY, refusal

from benchmark import launch, plot, results, run
from benchmark.suites import SUITES


def commands(capsys, *words):
    run.main([*words, "--dry-run"])
    return [shlex.split(line) for line in capsys.readouterr().out.splitlines()]


def test_a_crash_is_named_the_rest_go_on_and_a_rerun_does_only_what_is_left(tmp_path, capsys):
    words = ["--algorithms", "td3_bc", "--tasks", "pendulum", "--rows", "400", *TINY["td3_bc"]]
    blocked = tmp_path / "runs/custom/stand-in-own_pendulum_400/td3_bc/from1"
    blocked.mkdir(parents=True)
    (blocked / "checkpoint.pt").write_text("damaged")
    message = refusal(run.main, words)
    assert "from1 failed" in message and "damaged" in message
    assert capsys.readouterr().out.count("] finished") == 2
    (blocked / "checkpoint.pt").unlink()
    run.main(words)
    printed = capsys.readouterr().out
    assert "3 jobs, of which 2 are finished already" in printed
    assert printed.count("] finished") == 1
    (group,) = results.groups(results.read_all([tmp_path / "runs"])[0])
    assert [len(cell.values()) for cell in group.cells.values()] == [3]
    assert "--gamma 0.99, not 0.5" in refusal(run.main, [*words, "--gamma=0.5", "--num-seeds=1"])


def test_a_dry_run_lists_the_commands_and_writes_nothing(tmp_path, capsys):
    lines = commands(capsys, "table1", "--estimator-steps", "7", "--no-standardize", "--device=cpu")
    assert len(lines) == 8 * 15 * 10
    assert all(
        ("--estimator-steps" in line) == (Path(line[1]).stem in ("osc", "spot")) for line in lines
    )
    assert all("--no-standardize" in line and "--dataset" not in line for line in lines)
    assert len(commands(capsys, "table1", "--slurm", "gpu", "--gpus", "1")) == 8 * 15
    assert not any(tmp_path.iterdir())


def test_several_suites_are_one_list_of_jobs(capsys):
    both = commands(capsys, "table1", "table2")
    assert both == commands(capsys, "table1") + commands(capsys, "table2")
    lines = commands(capsys, "table1", "table2", "--online-steps", "7", "--algorithms", "bc", "iql")
    assert {Path(line[1]).stem for line in lines} == {"bc", "iql"}
    lines = commands(capsys, "table1", "table2", "--out", "x", "--algorithms", "dt")
    assert all(line[-2].startswith("x/table1/") for line in lines)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("tabel1", "unknown suite tabel1"),
        ("quick --stpes 5", "--stpes is not a flag"),
        ("quick --jobs 0", "--jobs must be above 0"),
        ("--algorithms oscar --tasks grid", "no algorithm oscar"),
        ("table1 --tasks hoper-medium", "did you mean hopper-medium"),
        ("", "nothing to run"),
    ],
)
def test_a_bad_command_is_refused(words, cause):
    assert cause in refusal(run.main, words.split())


def test_missing_data_fails_its_task_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run.osc, "D4RL_HOSTS", [])
    words = "--algorithms td3_bc --tasks hopper-medium grid --steps 5".split()
    assert "the data of hopper-medium failed" in refusal(run.main, words)
    assert "[1/1] finished" in capsys.readouterr().out


def test_each_gpu_gets_one_job_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    code = "import os; print(os.environ['CUDA_VISIBLE_DEVICES'])"
    jobs = [launch.Job("", tmp_path / name, ["-c", code]) for name in "ab"]
    assert [succeeded for _, succeeded in launch.locally(jobs, 2, 2)] == [True, True]
    assert [(job.folder / "log.txt").read_text() for job in jobs] == ["3\n", "5\n"]


def test_jobs_run_through_submitit(tmp_path, monkeypatch):
    import submitit

    executor = submitit.AutoExecutor
    monkeypatch.setattr(submitit, "AutoExecutor", lambda folder, _, **__: executor(folder, "local"))
    jobs = [launch.Job("", tmp_path / code, ["-c", f"exit({code})"]) for code in "01"]
    outcomes = launch.on_slurm(jobs, tmp_path, {"timeout_min": 5})
    assert {job.folder.name: succeeded for job, succeeded in outcomes} == {"0": True, "1": False}


WITH_AUTO = "quick", "auto", "methods", "own_table1"
FIGURES = {"sweeps": "fig4_sweeps", "ablation": "fig5_ablation", "grid": "fig1_grid"}


def in_this_process(jobs, slots, gpus):
    for job in jobs:
        importlib.import_module(Path(job.command[0]).stem).main(job.command[1:])
        yield job, True


@pytest.mark.parametrize("name", SUITES)
def test_every_suite_runs_to_its_table_and_figure(name, tmp_path, capsys, monkeypatch):
    """On the suite's last task, at a tiny budget."""
    if name not in ("auto", "grid"):
        monkeypatch.setattr(launch, "locally", in_this_process)
    words = [name, "--tasks", SUITES[name].tasks[-1], "--num-seeds", "1", "--steps", "4"]
    words += ["--stand-in", "--rows", "500", "--width", "16", "--eval-episodes", "1"]
    words += ["--estimator-steps", "4"] + ["--online-steps", "4"] * (
        name.endswith(("table2", "grid"))
    )
    run.main(words + ["--clone-steps", "4"] * (name in WITH_AUTO))
    assert "Last evaluation" in capsys.readouterr().out
    found = [json.loads(path.read_text()) for path in tmp_path.rglob("result.json")]
    assert len({result["config"]["out"] for result in found}) == len(SUITES[name].methods)
    assert {result["data_kind"] for result in found} == {"other" if name == "grid" else "stand-in"}
    plot.main(["runs"])
    assert (
        tmp_path / "runs/figures" / f"{FIGURES.get(name.removeprefix('own_'), 'curves')}.png"
    ).exists()
