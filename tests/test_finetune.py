import numpy as np
import osc
import osc_finetune
import pytest
import spot
import torch
from helpers import arrays, checkpoint, prepare, refusal, result, same_weights, train, write


@pytest.mark.parametrize(("offline", "online"), [(osc, osc_finetune), (spot, spot)])
def test_start_from_equals_training_from_scratch(offline, online, pendulum, tmp_path):
    source = train(offline, tmp_path / "source", *pendulum, "--num-seeds", 2)
    before, out = (source / "checkpoint.pt").read_bytes(), tmp_path / "out"
    online.main(["--start-from", str(source), "--online-steps", "210", "--out", str(out)])
    whole = train(online, tmp_path / "whole", *pendulum, "--num-seeds", 2, "--online-steps", 210)
    assert same_weights(out, whole)
    assert (source / "checkpoint.pt").read_bytes() == before
    found = result(out, "seed1")
    assert found["offline_return"] == result(source, "seed1")["return"] != found["return"]
    rewards = checkpoint(out)["online"]["rows"][1::2, 4]
    assert found["exploring_return"] == pytest.approx(rewards[:200].sum().item(), rel=1e-5)
    assert "already fine-tuned" in refusal(online.main, ["--start-from", str(out)])


def test_lambda_cools_from_the_start_of_fine_tuning():
    args = osc_finetune.Args(online_steps=1000, lam_end=0.2)
    shares = osc_finetune.cooling(torch.tensor([0, 500, 800, 999]), args)
    assert shares.tolist() == pytest.approx([1, 0.5, 0.2, 0.2])


def test_the_estimator_stays_frozen_and_lambda_is_cooled(pendulum, tmp_path):
    offline = checkpoint(train(osc, tmp_path / "a", *pendulum))["agent"]
    online = checkpoint(train(osc_finetune, tmp_path / "b", *pendulum, "--online-gamma", 0.5))[
        "agent"
    ]
    assert all(torch.equal(offline[key], online[key]) for key in offline if "estimator" in key)
    assert (online["lam"].item(), online["gamma"].item()) == pytest.approx((0.2, 0.5))


def test_the_large_mazes_have_their_own_presets(tmp_path):
    flags = ["--dataset", str(write(tmp_path / "a.hdf5", arrays(200, 29, 8))), "--env"]
    for task, expected in ("large-diverse", (0.35, 0.995)), ("umaze", (0.2, None)):
        args, _ = osc_finetune.configure([*flags, f"antmaze-{task}"])
        assert (args.lam_end, args.online_gamma, args.reward_shift) == (*expected, -1)


def test_online_rows_are_raw_and_each_run_samples_only_its_own(pendulum, tmp_path):
    flags = *pendulum, "--num-seeds", 2, "--online-steps", 300, "--reward-shift", -1
    flags += "--reward-scale", 2
    run = prepare(osc_finetune, *flags, "--out", tmp_path / "out")
    agent = osc_finetune.OSC(run)
    run.fit(agent, [*agent.stages(), stage := osc_finetune.online_stage(run, agent)])
    offline, online = run.table[:190], run.table[190:].view(300, 2, -1)
    angle, speed, torque = online[..., 1].atan2(online[..., 0]), online[..., 2], online[..., 3]
    torch.testing.assert_close(online[..., 4], -(angle**2 + 0.1 * speed**2 + 0.001 * torque**2))
    assert online[..., -1].all()  # a time limit is not a terminal
    batch = stage.sample(osc_finetune.Draws(run, "test", 10_000).at(99))
    for i in range(2):
        allowed = 2 * (torch.cat([offline[:, 4], online[:100, i, 4]]) - 1)
        assert np.array_equal(batch.reward[i].unique(), allowed.unique())


def test_an_online_step_is_joined_to_its_own_runs_next_one_once_that_is_made(pendulum):
    run = prepare(osc_finetune, *pendulum, "--num-seeds", 2)
    explorer = osc_finetune.Explorer(run, lambda state, noise: noise)
    for step in range(3):
        explorer.act(step)
    rows = 190 + torch.tensor([[0, 2, 4], [1, 3, 5]])
    batch = osc_finetune.look_ahead(run, run.batch(rows), 2, torch.tensor(0.5))
    assert (batch.row - 190).tolist() == [[2, 4, 4], [3, 5, 5]]
    assert batch.reward.isfinite().all()


def test_fine_tuning_needs_a_simulator(log, tmp_path):
    assert "needs a simulator" in refusal(train, osc_finetune, tmp_path / "out", "--dataset", log)
    assert not (tmp_path / "out").exists()
