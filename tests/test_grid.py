"""The paper's Fig. 1, on five seeds."""

import json

import numpy as np
import osc
import osc_finetune
import pytest


def panels(script, tmp_path, *lam):
    script.main(
        ["--env", "grid", "--num-seeds", "5", "--lam", *lam, "--out", str(tmp_path / "out")]
    )
    grids = [json.loads(path.read_text())["grid"] for path in tmp_path.rglob("result.json")]
    assert len(grids) == 5 * len(lam)
    return {name: np.array([grid[name] for grid in grids]) for name in grids[0]}


def test_only_osc_holds_to_the_goal(tmp_path):
    safe = panels(osc, tmp_path, "1.5", "3", "10")
    assert safe["behaviour"].mean(axis=0) == pytest.approx(np.linspace(0.9, 0.1, 8), abs=0.02)
    assert safe["OSC"].prod(axis=1).min() > 0.95
    assert safe["SPOT"][:, :4].min() > 0.9 > 0.1 > safe["SPOT"][:, 4:].max()
    assert np.abs(safe["BRAC"] - safe["behaviour"]).max() < 0.1


def test_fine_tuning_needs_both_cooling_and_online_data(tmp_path):
    goal = {name: x.prod(axis=1) for name, x in panels(osc_finetune, tmp_path, "2").items()}
    assert goal.pop("fine-tuned").min() > 0.95
    assert max(chance.max() for chance in goal.values()) < 0.01
