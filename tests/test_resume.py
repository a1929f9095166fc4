"""A run that was stopped ends, bit for bit, as one that was not."""

import errno
import importlib
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import osc
import osc_finetune
import pytest
import spot
import td3_bc
from helpers import ROOT, arrays, checkpoint, refusal, result, same_weights, train, words, write
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmark import results


def signal_at(monkeypatch, script, stage, step, number):
    call = script.Stepper.__call__

    def interrupted(self, now):
        call(self, now)
        if (self.stage.name, now) == (stage, step):
            signal.raise_signal(number)

    monkeypatch.setattr(script.Stepper, "__call__", interrupted)


@pytest.mark.parametrize(
    ("script", "stage", "number"),
    [
        (osc_finetune, "estimator", signal.SIGINT),
        (osc_finetune, "cloning", signal.SIGTERM),
        (osc_finetune, "policy", signal.SIGINT),
        (osc_finetune, "online", signal.SIGTERM),
        (spot, "online", signal.SIGINT),
    ],
)
def test_a_signal_in_any_stage_saves(script, stage, number, tmp_path, monkeypatch):
    data = write(tmp_path / "a.hdf5", arrays(200, 11, 3))
    flags = "--env hopper-medium --num-seeds 2 --dropout 0.1 --precision fp32 --steps 70".split()
    flags += ["--dataset", data, "--estimator-steps", 70, "--online-steps", 120] + [
        "--clone-steps",
        70,
    ] * (script != spot)
    whole = train(script, tmp_path / "whole", *flags)
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as caught:
        signal_at(patch, script, stage, 56, number)
        train(script, tmp_path / "out", *flags)
    assert caught.value.code == 128 + number
    assert checkpoint(out := tmp_path / "out")["done"][stage] == 57
    assert result(out)["status"] == "running"
    script.main(["--resume", "--out", str(out)])
    assert same_weights(whole, out)
    for key in "curve", "exploring_return", "status":
        assert result(whole, "seed1")[key] == result(out, "seed1")[key]


def test_kill_9_loses_only_the_steps_since_the_checkpoint(pendulum, tmp_path):
    flags = *pendulum, "--online-steps", 1500, "--save-every", 0.2, "--eval-every", 100
    command = words(osc_finetune, *flags, "--out", out := tmp_path / "out")
    with subprocess.Popen(
        [sys.executable, ROOT / "algorithms/osc_finetune.py", *command]
    ) as process:
        while not (
            (out / "seed0/result.json").exists() and result(out).get("online_steps", 0) > 300
        ):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert result(out)["status"] == "running"
    osc_finetune.main([*command, "--resume"])
    assert same_weights(out, train(osc_finetune, tmp_path / "whole", *flags))
    steps = [
        point.step for point in EventAccumulator(str(out / "seed0")).Reload().Scalars("online/Q")
    ]
    assert steps == sorted(set(steps))


@pytest.mark.parametrize("script", [osc, spot, td3_bc])
def test_raising_steps_goes_on(script, log, tmp_path):
    out = train(script, tmp_path / "out", "--dataset", log, "--steps", 11)
    train(script, out, "--dataset", log, "--steps", 20, "--resume")
    assert same_weights(out, train(script, tmp_path / "whole", "--dataset", log, "--steps", 20))


def test_a_full_disk_leaves_the_previous_checkpoint_whole(log, tmp_path, monkeypatch):
    before = (train(osc, out := tmp_path / "out", "--dataset", log) / "checkpoint.pt").read_bytes()

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in refusal(train, osc, out, "--dataset", log, "--steps", 20, "--resume")
    assert (out / "checkpoint.pt").read_bytes() == before
    assert not list(out.rglob("*.partial"))


def test_other_data_settings_or_scripts_are_refused_by_name(log, tmp_path):
    out = train(osc, tmp_path / "out", "--dataset", log)
    other = write(tmp_path / "other.hdf5", arrays(300))
    for flags, cause in [
        (["--dataset", other], "other data"),
        (["--lam", 2], "--lam (1.0,), not (2.0,)"),
        (["--steps", 5], "--steps 10, not 5"),
        (["--num-seeds", 2], "--num-seeds 1, not 2"),
    ]:
        assert cause in refusal(train, osc, out, "--resume", *flags)
    assert "a run of osc.py" in refusal(train, td3_bc, out, "--resume")
    moved = log.rename(tmp_path / "moved.hdf5")
    assert result(train(osc, out, "--resume", "--dataset", moved))["status"] == "finished"


@pytest.mark.parametrize("script", [osc, spot])
def test_a_reused_estimator_gives_the_same_run(script, log, tmp_path):
    source = train(script, tmp_path / "source", "--dataset", log, "--num-seeds", 2)
    flags = "--dataset", log, "--num-seeds", 2, "--lam", 2
    reused = train(script, tmp_path / "a", *flags, "--estimator-from", source)
    fresh = train(script, tmp_path / "b", *flags)
    assert "estimator" not in result(reused)["seconds"]
    assert (reused / "seed1/policy.pt").read_bytes() == (fresh / "seed1/policy.pt").read_bytes()
    for change, cause in [("--seed=1", "for seed 2"), ("--no-standardize", "--standardize True")]:
        assert cause in refusal(
            train, script, tmp_path / "c", *flags, change, "--estimator-from", source
        )


STORED = sorted((ROOT / "tests/stored").glob("format*/*/"))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_run_still_opens(stored, tmp_path):
    """Each was stopped part-way, so it can be tabulated, loaded and taken to its end."""
    script, out = importlib.import_module(stored.name), shutil.copytree(stored, tmp_path / "out")
    before = results.read(out / "seed0/result.json")
    played = script.evaluate(out / "seed0", 0, "Pendulum-v1", 1)["return"]
    assert np.isclose(played, before["return"], rtol=1e-3)
    script.main(
        ["--resume", "--out", str(out), "--dataset", str(ROOT / "tests/stored/format1/log.hdf5")]
    )
    assert result(out)["status"] == "finished"
    assert result(out)["config"].get("recipe") == before["config"].get("recipe")
    assert result(out)["curve"][: len(before["curve"])] == before["curve"]
