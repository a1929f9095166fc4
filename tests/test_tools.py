"""Judging a run, checking its support, and exporting it."""

import json
import re
import shlex
import shutil
import sys

import bc
import bcol
import bcq
import dt
import imageio.v3 as imageio
import numpy as np
import onnxruntime
import osc
import pytest
import td3_bc
import torch
from helpers import ROOT, TINY, arrays, refusal, toy, train, write

from benchmark import collect
from tools import evaluate, export, fqe, import_data
from tools.support import load_support


def run_onnx(path, **inputs):
    return onnxruntime.InferenceSession(path).run(
        None, {k: np.float32(x) for k, x in inputs.items()}
    )


@pytest.mark.parametrize("script", [td3_bc, bcq])
def test_an_export_needs_no_data_and_takes_any_batch(script, tmp_path):
    log = arrays(actions=2)
    log |= {"observations": log["observations"] + 1000, "actions": 50 + 50 * log["actions"]}
    out = train(script, tmp_path / "out", "--dataset", data := write(tmp_path / "a.hdf5", log))
    data.unlink()
    export.main([str(out)])
    for size in 1, 200:
        states = log["observations"][:size]
        (found,) = run_onnx(out / "seed0/policy.onnx", observation=states)
        assert found == pytest.approx(script.load_policy(out / "seed0")(states), abs=1e-3)
    assert [path.name for path in out.rglob("*onnx*")] == ["policy.onnx"]
    assert str(ROOT).encode() not in (out / "seed0/policy.onnx").read_bytes()
    assert "--overwrite" in refusal(export.main, [str(out)])


def test_exports_that_are_refused(log, tmp_path, monkeypatch):
    assert "dt.py has memory" in refusal(export.main, [str(train(dt, "a", "--dataset", log))])
    out = train(bc, "b", "--dataset", log)
    assert "bc.py has no support check" in refusal(export.main, [out, "--support"])
    assert "no policy.pt" in refusal(export.main, ["nowhere"])
    monkeypatch.setattr(bc, "load_policy", lambda _: lambda x: np.ones((len(x), 1), np.float32))
    assert "differs" in refusal(export.main, [out])
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnx onnxscript onnxruntime" in refusal(export.main, [out])
    assert not list(tmp_path.rglob("*.onnx"))


def test_the_support_check_is_a_quantile_of_the_data(tmp_path):
    rng = np.random.default_rng(0)
    actions = rng.normal(rng.choice([25, 75], (8000, 1)), 2)
    actions[:2, 0] = 0, 100
    data = write(tmp_path / "a.hdf5", log := arrays(8000) | {"actions": actions})
    flags = "--width 48 --estimator-steps 1500 --estimator-batch-size 128 --estimator-lr 5e-3"
    out = train(osc, tmp_path / "out", "--dataset", data, *flags.split())
    unusual, states = load_support(out / "seed0"), log["observations"][:1000]
    logged = unusual(states, actions[:1000])
    assert np.quantile(logged, [0.1, 0.5, 0.9]) == pytest.approx([0.1, 0.5, 0.9], abs=0.06)
    for outside in 5, 40, 50, 95, np.nan:  # 50 is the very ridge between the two modes
        assert np.median(unusual(states, np.full((1000, 1), outside))) > 0.99
    assert unusual(states[5], actions[5]) == pytest.approx(logged[5], abs=1e-3)
    export.main([str(out), "--support-only"])
    (found,) = run_onnx(out / "seed0/support.onnx", observation=states, action=actions[:1000])
    assert found == pytest.approx(logged, abs=5e-3)


def test_a_stored_run_of_format_1_has_a_support_check():
    stored = ROOT / "tests/stored/format1"
    unusual = load_support(stored / "osc_finetune", str(stored / "log.hdf5"))
    data = osc.load_data(None, str(stored / "log.hdf5"))
    assert np.median(unusual(data.states, data.actions)) == pytest.approx(0.5, abs=0.05)


def test_fitted_q_finds_known_values_and_an_action_outside_the_data(tmp_path):
    """The reward is the action, logged from U(0, 0.5): always playing a is worth a / (1 - γ)."""
    actions = np.random.default_rng(1).uniform(0, 0.5, (6000, 1))
    path = write(tmp_path / "a.hdf5", arrays(6000, rewards=actions[:, 0]) | {"actions": actions})
    judge = fqe.Judge(osc.load_data(toy("Unit-v0"), str(path)), 0, gamma=0.8, steps=500)
    assert judge.behaviour.value == pytest.approx(1.25, abs=0.06)
    inside, outside = (judge.estimate(lambda x, a=a: np.full((len(x), 1), a)) for a in (0.4, -0.5))
    assert inside.value == pytest.approx(2, abs=0.1)
    assert 0 < inside.margin < 0.2
    assert (inside.inside > 0.95, outside.inside < 0.05) == (True, True)


def test_ordinary_actions_that_add_up_to_an_unseen_state_are_not_trusted(tmp_path):
    """A level that the logs keep near 0. Adding 0.7 is a logged action, but takes it to 7."""
    actions, level = np.random.default_rng(1).uniform(-1, 1, (6000, 1)), np.zeros((6000, 1))
    for t in range(5999):
        level[t + 1] = 0.9 * level[t] + actions[t]
    log = arrays(6000, rewards=level[:, 0]) | {"observations": level, "actions": actions}
    judge = fqe.Judge(osc.load_data(None, str(write(tmp_path / "a.hdf5", log))), 0, 0.8, 400)
    idle, pushing = (judge.estimate(lambda x, a=a: np.full((len(x), 1), a)) for a in (0, 0.7))
    assert (idle.trusted, pushing.trusted, pushing.inside > 0.9) == (True, False, True)


def constant_run(out, data, action):
    saved = osc.load(path := train(bc, out, "--dataset", data) / "seed0/policy.pt")
    saved["layers"][-1] = [torch.zeros(1, 16), torch.tensor([action]).atanh()]
    torch.save(saved, path)
    return str(out)


def test_runs_are_ranked_and_a_far_policy_is_not_trusted(tmp_path, capsys):
    actions = np.random.default_rng(1).uniform(-0.3, 0.3, (6000, 1))
    actions[:2, 0] = -1, 1
    data = write(tmp_path / "a.hdf5", arrays(6000, rewards=actions[:, 0]) | {"actions": actions})
    runs = [
        constant_run(tmp_path / n, data, a) for n, a in [("low", -0.2), ("far", 0.9), ("high", 0.2)]
    ]
    capsys.readouterr()
    evaluate.main([*runs, "--gamma", "0.5", "--steps", "300"])
    printed = capsys.readouterr().out
    assert re.search(
        r"high/seed0 +1 .*\n.*low/seed0 +2 .*\n.*far/seed0 .* too far .*\nthe logged", printed
    )
    assert "These are estimates" in printed
    evaluate.main([*runs, "--env", toy("Unit-v0"), "--episodes", "3"])
    assert re.search(r"far/seed0 +1 +9 +9 to 9 .*\n.*high/seed0 +2 +2 ", capsys.readouterr().out)


def test_estimates_that_are_refused(log, tmp_path):
    first = train(bc, "a", "--dataset", log)
    other = train(bc, "b", "--dataset", write(tmp_path / "b.hdf5", arrays(300)))
    assert "too short" in refusal(evaluate.main, [first])
    assert "different data" in refusal(evaluate.main, [first, other])
    assert "has memory" in refusal(evaluate.main, [train(dt, "c", "--dataset", log)])
    assert "needs a simulator" in refusal(evaluate.main, [first, "--video", "a.gif"])


def test_the_interval_of_a_mean():
    values = np.random.default_rng(0).normal(size=400)
    error = 1.96 * values.std() / 20
    assert evaluate.interval(values) == pytest.approx(values.mean() + [-error, error], abs=0.01)


def test_budgets_are_swept_from_one_model(pendulum, capsys):
    out = train(bcol, "out", *pendulum)
    evaluate.main([out, "--episodes", "2", "--budgets", "0", "5"])
    assert sorted(re.findall(r"seed0, budget (\d)", capsys.readouterr().out)) == ["0", "5"]


@pytest.mark.parametrize("name", ["swing.gif", "swing.mp4"])
def test_a_video(name, pendulum):
    evaluate.main([train(bc, "out", *pendulum), "--episodes", "2", "--video", name])
    frames = imageio.imread(name, index=None)
    assert len(frames) > 50
    assert not np.array_equal(frames[0], frames[20])


def test_the_commands_of_the_walkthrough(tmp_path, capsys):
    """Each runs as the page gives it, on less data and with fewer updates."""
    page = (ROOT / "docs/logs.md").read_text("utf-8").replace("\\\n", "")
    shorter = {"collect": ["--rows", "6000"], "osc": TINY["osc"], "evaluate": ["--steps", "20"]}
    modules = {
        module.__name__.split(".")[-1]: module
        for module in (collect, import_data, osc, evaluate, export)
    }
    ran = []
    for name, words in re.findall(r"^python \w+/(\w+)\.py (.*)$", page, re.MULTILINE):
        modules[name].main([*shlex.split(words, comments=True), *shorter.get(name, [])])
        ran.append(name)
    assert set(ran) == set(modules)
    assert (tmp_path / "minari/logs/heater-v0/summary.png").stat().st_size > 10_000
    space = {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, space)
    assert 0 <= space["action"].item() <= 100
    names = space["session"].get_modelmeta().custom_metadata_map["observation_columns"]
    assert json.loads(names)[:3] == ["tank_c", "hour_sin", "hour_cos"]
    shutil.rmtree(tmp_path / "minari")
    assert "give --dataset" in refusal(evaluate.main, ["runs/heater"])
