"""The parts of OSC's `auto` recipe."""

import numpy as np
import osc
import pytest
import torch
from helpers import arrays, prepare, result, train, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from benchmark import collect, toys


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(st.integers(2, 6), st.booleans()), min_size=1, max_size=5), st.integers(1, 4)
)
def test_a_look_ahead_sums_its_own_episodes_rewards(tmp_path, episodes, steps):
    rows, expected = [], []
    for number, (length, terminates) in enumerate(episodes):
        states = [10.0 * number + t for t in range(length + 1)]
        for t in range(length):
            last, n = t == length - 1, min(steps, length - t)
            rows.append((states[t], states[t + 1], last and terminates, last))
            total = sum(0.5**k * states[t + k] for k in range(n))
            dead = terminates and t + n == length
            expected.append([total, states[t + n], 0 if dead else 0.5 ** (n - 1)])
    state, after, terminals, timeouts = map(np.array, zip(*rows, strict=True))
    log = arrays(len(rows), rewards=state, terminals=terminals, timeouts=timeouts)
    data = write(tmp_path / "a.hdf5", log | {"observations": state, "next_observations": after})
    run = prepare(osc, "--dataset", data, "--no-standardize", "--reward-scale", 1)
    batch = osc.look_ahead(run, run.batch(torch.arange(len(rows))[None]), steps, torch.tensor(0.5))
    found = torch.stack([batch.reward[0], batch.next_state[0, :, 0], batch.alive[0]], dim=1)
    assert found.tolist() == expected


def test_shuffled_transitions_are_never_joined(tmp_path):
    log = arrays(next_observations=np.random.default_rng(1).normal(size=(200, 3)))
    run = prepare(osc, "--dataset", write(tmp_path / "a.hdf5", log))
    assert not osc.following(run, run.batch(torch.arange(200)[None]))[1].any()


@pytest.mark.parametrize("unit", [1e-3, 1e4])
def test_the_rewards_unit_changes_nothing(unit, tmp_path):
    actions = []
    for scale in 1, unit:
        data = write(tmp_path / f"{scale}.hdf5", arrays(rewards=scale * arrays()["rewards"]))
        out = train(osc, tmp_path / f"{scale}", "--dataset", data, "--precision", "fp32")
        actions.append(osc.load_policy(out / "seed0")(arrays()["observations"]))
    assert actions[0] == pytest.approx(actions[1], abs=1e-5)


def test_the_horizon_is_longer_where_episodes_can_end(log, tmp_path):
    ending = write(tmp_path / "a.hdf5", arrays(terminals=np.arange(200) == 19))
    for data, flags, gamma in (log, [], 0.99), (ending, [], 0.997), (ending, ["--gamma=.99"], 0.99):
        assert osc.configure(["--dataset", str(data), *flags])[0].gamma == gamma


def test_a_rare_mode_is_inside_the_support_and_the_gap_is_not(tmp_path):
    rng = np.random.default_rng(0)
    actions = rng.normal(rng.choice([-0.5, 0.5], (20_000, 1), p=[0.95, 0.05]), 0.04)
    actions[:2, 0] = -1, 1  # these fix the bounds
    data = write(tmp_path / "a.hdf5", arrays(20_000) | {"actions": actions})
    flags = "--width 64 --estimator-steps 1500 --estimator-batch-size 256 --estimator-lr 5e-3"
    agent = osc.AutoOSC(run := prepare(osc, "--dataset", data, *flags.split()))
    stepper = osc.Stepper(run, agent.stages()[0])
    for step in range(1500):
        stepper(step)
    agent.calibrate()
    state, draws = torch.zeros(1, 300, 3), osc.Draws(run, "test", 300)
    f = {
        a: agent.estimator(state, torch.full((1, 300, 1), a), draws) for a in (-0.5, -0.2, 0.5, 0.8)
    }
    assert max(f[-0.5].max(), f[0.5].max()) < agent.boundary.eps < min(f[-0.2].min(), f[0.8].min())


def test_it_finds_the_rare_good_mode(tmp_path):
    collect.main(["spindle", "--rows", "20000", "--out", str(data := tmp_path / "a.hdf5")])
    flags = "--width 64 --batch-size 256 --estimator-batch-size 256 --estimator-steps 3000"
    flags += " --clone-steps 2000 --steps 3000 --eval-episodes 10"
    out = train(osc, "out", "--env", toys.TASKS["spindle"], "--dataset", data, *flags.split())
    assert result(tmp_path / out)["data_score"] < 45
    assert result(tmp_path / out)["score"] > 70


@pytest.mark.parametrize("task", ["point-umaze", "point-medium"])
def test_no_logged_trip_leads_from_the_start_to_the_goal(task, tmp_path):
    collect.main([task, "--rows", "20000", "--out", str(path := tmp_path / "a.hdf5")])
    data = osc.load_data(None, str(path))
    arrived = np.isin(data.episode, np.flatnonzero(data.returns))
    assert arrived.any()
    assert np.abs(data.table[arrived, :2]).max(axis=1).min() > 2  # the start's cell
    assert data.reference == (0, 1)
