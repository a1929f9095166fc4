"""The baselines' losses, against values worked out apart from the scripts."""

import bc
import bcq
import brac
import cql
import dt
import iql
import numpy as np
import pytest
import rebrac
import torch
from helpers import arrays, prepare, write
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from torch import nn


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


def normal(x, mean, log_std):
    return stats.norm(mean, np.exp(log_std)).logpdf(x).sum(-1)


def squashed(mean, log_std, noise):
    u = mean + np.exp(log_std) * noise
    return np.tanh(u), normal(u, mean, log_std) + np.log(np.cosh(u) ** 2).sum(-1)


def both(critic, state, action):
    """Q from the two critics, for any number of actions in each state."""
    states = np.broadcast_to(state[:, None] if action.ndim == 3 else state, (*action.shape[:-1], 3))
    return np.stack(
        [forward(critic, np.concatenate([states, action], -1), i)[..., 0] for i in (0, 1)]
    )


def test_bcs_loss(setup):
    run, batch, (s, a, *_), draws = setup(bc)
    agent = bc.BC(run)
    expected = np.square(np.tanh(forward(agent.policy, s)) - a).mean()
    assert agent.update(batch, draws)["actor_loss"].item() == pytest.approx(expected, rel=1e-5)


def test_top_keeps_the_best_whole_episodes_and_the_earlier_of_a_tie(tmp_path):
    rewards = np.repeat([1, 5, 3, 5, 5, 0, 0, 0, 0, 0], 20)
    data = bc.load_data(None, str(write(tmp_path / "a.hdf5", arrays(rewards=rewards))))
    assert bc.best_episodes(data, 0.2).episode.tolist() == [1] * 19 + [3] * 19
    assert set(bc.best_episodes(data, 0.01).episode) == {1}


def test_iqls_three_losses(setup):
    run, batch, (s, a, r, after, alive), draws = setup(iql, "--beta", 30, "--expectile", 0.8)
    agent = iql.IQL(run)
    q, qs, mean = (
        both(agent.critic, s, a).min(0),
        both(agent.critic, s, a),
        forward(agent.policy, s),
    )
    u = q - forward(agent.v, s)[:, 0]
    found = {name: x.mean().item() for name, x in agent.update(batch, draws).items()}
    assert found["value_loss"] == pytest.approx((abs(0.8 - (u < 0)) * u**2).mean(), rel=1e-4)
    weight = np.minimum(np.exp(30 * (q - forward(agent.v, s)[:, 0])), 100)  # V has now moved
    assert 0 < (weight == 100).mean() < 1
    assert found["actor_loss"] == pytest.approx(
        -(weight * normal(a, np.tanh(mean), 0)).mean(), rel=1e-4
    )
    target = r + 0.99 * alive * forward(agent.v, after)[:, 0]
    assert found["critic_loss"] == pytest.approx(np.square(qs - target).mean(1).sum(), rel=1e-4)


def test_orthogonal_weights(setup):
    weight = iql.IQL(setup(iql)[0]).v.layers[1][0][0].detach()
    torch.testing.assert_close(weight.T @ weight, 2 * torch.eye(16))


@pytest.mark.parametrize("maze", [False, True])
def test_cqls_losses(maze, setup):
    flags = ["--max-backup", "--target-gap", 0.8, "--floor", 5.2] if maze else []
    run, batch, (s, a, r, after, alive), draws = setup(cql, *flags)
    agent = cql.CQL(run)
    agent.critic.layers[-1][0].data *= 100
    agent.critic_target.follow(agent.critic, 1.0)

    def sample(state, noise):
        mean, raw = np.split(forward(agent.actor, state)[:, None], 2, -1)
        return squashed(mean, raw - 1, noise.numpy())

    backups = sample(after, draws.normal("backup", 10 if maze else 1, 2)[0])[0]
    target = r + 0.99 * alive * both(agent.critic, after, backups).min(0).max(1)
    noise = draws.normal("proposals", 3, 10, 2)[0]
    terms = []
    for action, log_p in sample(s, noise[:, 0]), sample(after, noise[:, 1]):
        terms.append(np.maximum(both(agent.critic, s, action), 0.1 if maze else -np.inf) - log_p)
    terms.append(both(agent.critic, s, 2 * stats.norm.cdf(noise[:, 2]) - 1) + np.log(4))
    gap = special.logsumexp(np.concatenate(terms, -1), -1) - both(agent.critic, s, a)
    penalty = np.e * 10 * (np.maximum(gap, 5.2) - 0.8) if maze else 10 * gap
    critic_loss = (np.square(both(agent.critic, s, a) - target) + penalty).mean(1).sum()
    action, log_pi = sample(s, draws.normal("action", 2)[0][:, None])
    actor_loss = (log_pi - both(agent.critic, s, action).min(0)).mean()
    found = agent.update(batch, draws, torch.full((1, 32), 0.1) if maze else None)
    assert found["critic_loss"].item() == pytest.approx(critic_loss, rel=1e-4)
    assert found["actor_loss"].item() == pytest.approx(actor_loss, rel=1e-4)
    assert agent.log_alpha[0].item() < 0  # the entropy is above its target
    assert (agent.log_multiplier[0].item() > 1) == maze  # and so is the gap


def test_cal_qls_bound_is_the_return_to_go(tmp_path):
    log = arrays(6, rewards=np.array([0, 0, 1, 0, 0, 0]), terminals=np.arange(6) == 2)
    data = cql.load_data(None, str(write(tmp_path / "a.hdf5", log)))
    bound = cql.earned(cql.Args(gamma=0.5, reward_shift=-0.5, reward_scale=10), data)
    assert bound.tolist() == [-6.25, -2.5, 5, -10, -10]


@given(st.lists(st.tuples(st.floats(-9, 9), st.sampled_from([0, 0.5, 1, 1])), min_size=1))
def test_to_go_agrees_with_a_loop(steps):
    (reward, carry), expected = np.array(steps, float).T, [0.0]
    carry[-1] = 0
    for r, c in zip(reward[::-1], carry[::-1], strict=True):
        expected.insert(0, r + c * expected[0])
    assert dt.to_go(reward, carry) == pytest.approx(expected[:-1], abs=1e-9)


@pytest.mark.parametrize("form", ["value", "policy"])
def test_bracs_losses(form, setup):
    run, batch, (s, a, r, after, alive), draws = setup(brac, "--form", form, "--alpha", 2)
    agent, noise = brac.BRAC(run), draws.at(7).normal("actions", 2, 5, 2)[0].numpy()

    def gaussian(net, state):
        mean, raw = np.split(forward(net, state)[:, None], 2, -1)
        return mean, -5 + 2.5 * (np.tanh(raw) + 1)

    def log_behaviour(state, action):
        action = action.clip(-0.999, 0.999)
        density = normal(np.arctanh(action), *gaussian(agent.estimator, state))
        return density - np.log(1 - action**2).sum(-1)

    def act(state, noise):
        action, log_pi = squashed(*gaussian(agent.actor, state), noise)
        return action[:, 0], (log_pi - log_behaviour(state, action))[:, 1:].mean(1)

    (next_action, next_kl), (action, kl) = act(after, noise[:, 0]), act(s, noise[:, 1])
    value = both(agent.critic, after, next_action).min(0) - (form == "value") * 2 * next_kl
    critic_loss = np.square(both(agent.critic, s, a) - r - 0.99 * alive * value).mean(1).sum()
    found = agent.update(batch, draws)
    assert found["critic_loss"].item() == pytest.approx(critic_loss, rel=1e-4)
    actor_loss = (2 * kl - both(agent.critic, s, action).min(0)).mean()
    assert found["actor_loss"].item() == pytest.approx(actor_loss, rel=1e-4)
    likelihood = log_behaviour(s, a[:, None]).mean()
    assert agent.fit_behaviour(batch, draws)["loss"].item() == pytest.approx(-likelihood, rel=1e-4)


def test_bcqs_target_and_its_policy(setup, tmp_path):
    run, batch, (s, a, r, after, alive), draws = setup(bcq, "--phi", 0.3)
    agent = bcq.BCQ(run)

    def propose(nudger, state, z):
        states = np.repeat(state[:, None], z.shape[1], 1)
        action = np.tanh(
            forward(agent.vae.decoder, np.concatenate([states, z.clip(-0.5, 0.5)], -1))
        )
        return (action + 0.3 * np.tanh(forward(nudger, np.concatenate([states, action], -1)))).clip(
            -1, 1
        )

    critic, nudger = agent.critic.target(), agent.actor.target()
    found = agent.update(batch, draws)  # the VAE moves first
    q = both(critic, after, propose(nudger, after, draws.normal("next_latents", 10, 4)[0].numpy()))
    target = r + 0.99 * alive * (0.75 * q.min(0) + 0.25 * q.max(0)).max(1)
    expected = np.square(both(critic, s, a) - target).mean(1).sum()
    assert found["critic_loss"].item() == pytest.approx(expected, rel=1e-4)
    saved = agent.policy(0) | {"mean": 0, "scale": 1, "low": -torch.ones(2), "high": torch.ones(2)}
    candidates = propose(agent.actor, s, np.tile(saved["latents"], (32, 1, 1)))
    chosen = both(agent.critic, s, bcq.act(saved, batch.state[0]).numpy())[0]
    assert chosen == pytest.approx(both(agent.critic, s, candidates)[0].max(1), abs=1e-5)


@pytest.fixture
def transformer(setup):
    run, batch, _, draws = setup(dt, "--depth", 2, "--dropout", 0, "--reward-scale", 1)
    agent = dt.DT(run)
    for weight in agent.named.values():
        weight.data += 0.2 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return agent, batch, draws


def test_dts_loss_is_that_of_pytorchs_own_transformer(transformer):
    agent, batch, draws = transformer
    w, (history, real) = {k: x[0].detach() for k, x in agent.named.items()}, agent.window(batch.row)
    parts = zip(("return", "state", "action"), history, strict=False)
    tokens = [x[0] @ w[name] + w[f"{name}_bias"] + w["time"][history[3][0]] for name, x in parts]

    def norm(name, x):
        return nn.functional.layer_norm(x, (16,), w[name][0], w[f"{name}_bias"][0])

    x = norm("first_norm", torch.stack(tokens, 2).flatten(1, 2))
    names = {"self_attn.in_proj_": "qkv", "self_attn.out_proj.": "mix", "linear1.": "up"}
    names |= {"linear2.": "down", "norm1.": "attention_norm", "norm2.": "mlp_norm"}
    for i in range(2):
        block = nn.TransformerEncoderLayer(16, 1, 64, 0, "gelu", batch_first=True, norm_first=True)
        state = {f"{k}weight": w[f"{v}{i}"].T.squeeze() for k, v in names.items()}
        block.load_state_dict(state | {f"{k}bias": w[f"{v}{i}_bias"][0] for k, v in names.items()})
        x = block(x, nn.Transformer.generate_square_subsequent_mask(12))
    actions = (norm("last_norm", x)[:, 1::3] @ w["head"] + w["head_bias"]).tanh()
    expected = (actions - history[2][0])[real[0]].square().mean().item()
    assert agent.update(batch, draws)["actor_loss"].item() == pytest.approx(expected, rel=1e-4)


def test_dt_does_not_see_its_label_or_the_future(transformer):
    agent, batch, _ = transformer
    history = agent.window(batch.row)[0]
    before = dt.predict(agent.named, history)
    for kind, step, first_changed in (0, 2, 2), (1, 2, 2), (2, 1, 2):  # return, state, action
        changed = [x.clone() for x in history]
        changed[kind][:, :, step:] += 1
        after = dt.predict(agent.named, changed)
        assert torch.equal(before[:, :, :first_changed], after[:, :, :first_changed])
        assert not torch.allclose(before[:, :, first_changed], after[:, :, first_changed])


def test_dts_windows_stay_in_their_episode_and_acting_sees_the_same(transformer):
    agent, *_ = transformer
    history, real = agent.window(torch.tensor([[0, 5]]))
    rewards, data = agent.run.data.rewards, agent.run.data
    assert real[0].tolist() == [[True] * 4, [True, True, False, False]]
    assert history[3][0].tolist() == [[0, 1, 2, 3], [5, 6, 6, 6]]
    assert history[0][0, 0, :, 0] == pytest.approx([rewards[t:7].sum() for t in range(4)])
    policy = dt.Policy(agent.run.units | agent.policy(0), rewards[:7].sum())
    played = np.array([policy(data.states[t], rewards[t - 1]) for t in range(4)])
    history[2][0, 0] = torch.tensor(2 * (played - data.low) / (data.high - data.low) - 1)
    predicted = dt.predict(agent.named, history)[0, 0]
    torch.testing.assert_close(predicted, history[2][0, 0], atol=1e-4, rtol=0)
    policy.reset()
    assert np.array_equal(policy(data.states[0]), played[0])
