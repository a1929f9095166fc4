"""The baselines' losses, against values worked out apart from the scripts."""

import numpy as np
import pytest
import rebrac
import torch
from helpers import arrays, prepare, write


def forward(net, x, member=0, activation=lambda x: np.maximum(x, 0)):
    """One of an MLP's networks, in numpy."""
    for i, (weight, bias) in enumerate(net.layers):
        x = (activation(x) if i else x) @ weight[member].detach().numpy().astype(float)
        x = x + bias[member].detach().numpy()
    return x


@pytest.fixture
def setup(tmp_path):
    """Gives a script's run, its first 32 rows as a batch and in numpy, and the draws."""
    log = arrays(200, 3, 2, terminals=np.arange(200) % 7 == 6)
    path = write(tmp_path / "a.hdf5", log)

    def make(script, *flags):
        run = prepare(script, "--dataset", path, "--precision", "fp32", *flags)
        batch = run.batch(torch.arange(32)[None])
        return run, batch, [x[0].numpy() for x in batch[:5]], script.Draws(run, "test", 32)

    return make


def test_rebracs_two_penalties(setup):
    run, batch, (s, a, r, after, alive), draws = setup(rebrac, "--actor-beta=2", "--critic-beta=3")
    agent = rebrac.ReBRAC(run)

    def normalised(x):
        x = np.maximum(x, 0)
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)

    def qs(state, action):
        return np.stack(
            [forward(agent.critic, np.c_[state, action], i, normalised)[:, 0] for i in (0, 1)]
        )

    noise = (0.2 * draws.normal("smoothing", 2)[0].numpy()).clip(-0.5, 0.5)
    next_action = (np.tanh(forward(agent.actor, after)) + noise).clip(-1, 1)
    logged_next = run.batch(torch.arange(1, 33)[None]).action[0].numpy()
    distance = np.square(next_action - logged_next).sum(1)
    distance[18] = 0  # the action after it was in a timeout row
    target = r + 0.99 * alive * (qs(after, next_action).min(0) - 3 * distance)
    expected = np.square(qs(s, a) - target).mean(1).sum()
    assert agent.critic_loss(batch, draws).item() == pytest.approx(expected, rel=1e-4)
    before = np.tanh(forward(agent.actor, s))
    loss = agent.update(batch, draws.at(1))["actor_loss"].item()
    q = qs(s, before).min(0)  # from the critics as they are after their step
    assert loss == pytest.approx(
        2 * np.square(before - a).sum(1).mean() - q.mean() / abs(q).mean(), rel=1e-4
    )
