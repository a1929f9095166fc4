"""The maths, held to values that come from outside the scripts."""

import math
from types import SimpleNamespace

import numpy as np
import osc
import pytest
import spot
import td3_bc
import torch
from helpers import arrays, checkpoint, prepare, train, write
from scipy import stats
from torch import nn, tensor

from benchmark.plain import PlainOSC

ALPHA_BAR = np.cumprod([math.exp(-0.02 - 4.95 * (2 * t - 1) / 25) for t in range(1, 6)])
Q, F = tensor([[1.0, -3.0], [2.0, 6.0]]), tensor([[0.5, 0.7], [0.0, 9.0]])


def test_osc_loss_by_hand():
    loss = osc.osc_loss(
        osc.relative_value(Q), F, tensor([2.0, 1.0]), tensor([10.0, 10.0]), tensor([0.5, 0.0])
    )
    assert loss.tolist() == pytest.approx([0.5 - (0.5 + 1 / (1 + math.e**2)), -1 - 0.25])


def test_spot_loss_by_hand():
    assert spot.spot_loss(Q, F, tensor([2.0, 1.0])).tolist() == pytest.approx([0.5 + 1.2, -1 + 4.5])


def test_td3_bc_loss_by_hand():
    action = tensor([[[1.0, 0.0], [0.0, 1.0]], [[0.5, 0.5], [0.5, 0.5]]])
    loss, cloning = td3_bc.td3_bc_loss(Q, action, torch.zeros(2, 2, 2), tensor([2.5, 1.0]))
    assert cloning.tolist() == [0.5, 0.25]
    assert loss.tolist() == [1.25 + 0.5, -1 + 0.25]


def test_the_divisor_of_q_carries_no_gradient():
    q = Q.clone().requires_grad_()
    osc.relative_value(q).sum().backward()
    assert q.grad.tolist() == [[0.25, 0.25], [0.125, 0.125]]


def test_mish_and_its_slope_match_pytorch():
    x = torch.cat([torch.linspace(-30, 30, 2001), tensor([-1e4, 1e4])]).requires_grad_()
    ours, theirs = osc.mish(x), nn.functional.mish(x)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, theirs)))


def fitted_estimator(tmp_path, actions):
    rows = len(actions)
    actions[:2] = [[-1] * actions.shape[1], [1] * actions.shape[1]]  # these fix the bounds
    data = write(tmp_path / "a.hdf5", arrays(rows, actions=1) | {"actions": actions.clip(-1, 1)})
    flags = "--width 64 --estimator-steps 1500 --estimator-batch-size 512 --estimator-lr 5e-3"
    run = prepare(osc, "--dataset", data, *flags.split())
    agent = osc.OSC(run)
    stepper = osc.Stepper(run, agent.stages()[0])
    for step in range(1500):
        stepper(step)

    def mean_f(action):
        state, draws = torch.zeros(1, 50_000, 3), osc.Draws(run, "test", 50_000)
        return agent.estimator(state, tensor(action).expand(1, 50_000, -1), draws).mean().item()

    return agent, mean_f


def test_f_reaches_the_closed_form_for_a_gaussian_behaviour(tmp_path):
    mu, v = 0.1, 0.04
    agent, mean_f = fitted_estimator(
        tmp_path, np.random.default_rng(0).normal(mu, 0.2, (50_000, 2))
    )
    levels = agent.estimator.alpha_bar[:, 0].tolist()
    assert levels == pytest.approx([0.804, 0.435, 0.158, 0.0388, 0.0064], rel=5e-3)
    d = ALPHA_BAR * v + 1 - ALPHA_BAR
    for distance in 0.0, 0.2, 0.4:
        best = (ALPHA_BAR * v / d) ** 2 + ALPHA_BAR * (1 - ALPHA_BAR) * distance**2 / d**2
        assert mean_f([mu + distance, mu - distance]) == pytest.approx(best.mean(), 0.1, 0.003)


def test_f_is_larger_between_two_modes_than_at_either(tmp_path):
    rng = np.random.default_rng(0)
    _, mean_f = fitted_estimator(tmp_path, rng.normal(rng.choice([-0.7, 0.7], (20_000, 1)), 0.05))
    assert mean_f([0.0]) > 1.15 * max(mean_f([-0.7]), mean_f([0.7]))


def linears(net):
    return [module for module in net.modules() if isinstance(module, nn.Linear)]


def test_updates_match_the_plain_version(tmp_path, monkeypatch):
    """The second run of a stack, with the same weights and draws as benchmark/plain.py."""
    data = write(tmp_path / "a.hdf5", arrays(200, 3, 2, terminals=np.arange(200) % 7 == 0))
    flags = "--recipe paper --num-seeds 2 --precision fp32 --lam 0.3 --alpha 10 --eps 0.6"
    run = prepare(osc, "--dataset", data, *flags.split())
    ours, plain = osc.OSC(run), PlainOSC(3, 2, width=16)
    pairs = [(ours.estimator.z_phi, 1, plain.z_phi), (ours.estimator.embed, 1, plain.embed)]
    pairs += [(ours.actor, 1, plain.actor), (ours.actor_target, 1, plain.actor_target)]
    for member, i in enumerate((1, 3)):
        pairs += [(ours.critic, i, plain.critics[member])]
        pairs += [(ours.critic_target, i, plain.critic_targets[member])]
    for stack, i, net in pairs:
        for (weight, bias), layer in zip(stack.layers, linears(net), strict=True):
            layer.load_state_dict({"weight": weight[i].T, "bias": bias[i, 0]})
    queue, draws = [], osc.Draws(run, "test", 32)
    monkeypatch.setattr(torch, "randn_like", lambda _: queue.pop(0))
    monkeypatch.setattr(torch, "randint", lambda *_: queue.pop(0))
    monkeypatch.setattr(nn.Dropout, "forward", lambda _, x: x * queue.pop(0))
    for step in range(6):
        batch = run.sample(draws.at(step))
        metrics = ours.update(batch, draws)
        queue[:] = [
            draws.normal("smoothing", 2)[1],
            *draws.dropout("target_dropout", 0.1, 16)[:, 1],
        ]
        queue += [*draws.dropout("dropout", 0.1, 16)[:, 1], draws.integers("t", 5)[1]]
        queue += [draws.normal("z", 2)[1]]
        losses = [metrics[name][1].item() for name in metrics if name.endswith("loss")]
        assert losses == pytest.approx(plain.update(*(x[1] for x in batch[:5])), rel=1e-5)
    for stack, i, net in pairs:
        for (weight, bias), layer in zip(stack.layers, linears(net), strict=True):
            torch.testing.assert_close(weight[i].T, layer.weight, rtol=0, atol=1e-6)
            torch.testing.assert_close(bias[i, 0], layer.bias, rtol=0, atol=1e-6)


def test_bf16_keeps_q_close_to_fp32(log):
    runs = [
        prepare(osc, "--dataset", log, "--width", 256, "--precision", p) for p in ("fp32", "bf16")
    ]
    batch = runs[0].sample(osc.Draws(runs[0], "test", 256))
    exact, rounded = (osc.q_values(osc.OSC(run).critic, *batch[:2], 2) for run in runs)
    assert rounded.dtype == torch.float32
    assert 0 < (exact - rounded).abs().max() < 0.02 * exact.abs().max()


def test_dropout_masks_have_the_law_of_dropout(log):
    draws = osc.Draws(prepare(osc, "--dataset", log), "test", 256)
    masks = torch.stack([draws.at(50 * i).dropout("d", 0.1, 256) for i in range(20)])
    assert masks.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert masks.mean() == pytest.approx(1, abs=0.003)
    assert ((masks[:, 0] == 0) & (masks[:, 1] == 0)).float().mean() == pytest.approx(0.01, abs=1e-3)


@pytest.mark.parametrize(("script", "name"), [(osc, "lam"), (spot, "lam"), (td3_bc, "alpha")])
def test_changing_one_runs_setting_leaves_the_others_bit_identical(script, name, log, tmp_path):
    outs = [train(script, tmp_path / x, "--dataset", log, f"--{name}", 0.1, x, 1) for x in "25"]
    first, second = (checkpoint(out)["agent"] for out in outs)
    for key in [key for key in first if key.startswith(("actor.", "critic."))]:
        others = torch.arange(len(first[key])) % 3 != 1
        assert torch.equal(first[key][others], second[key][others])
    assert not torch.equal(first["actor.weight0"][1], second["actor.weight0"][1])


def test_a_seed_trains_alike_alone_and_in_a_stack(log, tmp_path):
    flags = "--dataset", log, "--precision", "fp32", "--dropout", 0.1
    alone = checkpoint(train(osc, tmp_path / "a", *flags, "--seed", 2))["agent"]
    stack = checkpoint(train(osc, tmp_path / "b", *flags, "--num-seeds", 3))["agent"]
    for key in "actor.weight1", "estimator.z_phi.weight1", "estimator.edge":
        torch.testing.assert_close(alone[key][0], stack[key][2])
        assert not torch.allclose(alone[key][0], stack[key][1])


@pytest.fixture
def cvae(tmp_path):
    """A CVAE with fixed noise, and the log-densities of its parts, taken from scipy."""
    model = spot.CVAE(prepare(spot, "--dataset", write(tmp_path / "a.hdf5", arrays(200, 3, 2))))
    state, action = tensor([[[0.3, -1.0, 2.0]]]), tensor([[[0.5, -0.2]]])
    mean, log_std = (x.detach().numpy().ravel() for x in model.posterior(state, action))

    def log_terms(noise):
        z = mean + np.exp(log_std) * noise.numpy()
        decoded = model.decoder(torch.cat([state, tensor(z)[None, None]], -1)).tanh().detach()
        likelihood = stats.norm(decoded.ravel(), 0.125**0.5).logpdf(action.ravel()).sum()
        ratio = stats.norm.logpdf(z) - stats.norm(mean, np.exp(log_std)).logpdf(z)
        return likelihood + math.log(2 * math.pi * 0.125), ratio.sum()  # less the constant

    noise = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
    return model.requires_grad_(False), state, action, noise, log_terms


def test_the_cvae_gives_the_scaled_elbo(cvae):
    model, state, action, noise, log_terms = cvae
    mean, log_std = model.posterior(state, action)
    normal = torch.distributions.Normal
    kl = torch.distributions.kl_divergence(normal(mean, log_std.exp()), normal(0, 1)).sum()
    f = model(state, action, SimpleNamespace(normal=lambda *_: noise[None, :1]))
    assert f.item() == pytest.approx((kl.item() - log_terms(noise[0])[0]) / 8, rel=1e-4)


def test_the_cvae_gives_the_scaled_iwae_bound(cvae):
    model, state, action, noise, log_terms = cvae
    f = spot.iwae(model, state, action, SimpleNamespace(normal=lambda *_: noise[None, None]), 5)
    bound = np.log(np.mean([np.exp(sum(log_terms(row))) for row in noise]))
    assert f.item() == pytest.approx(-bound / 8, rel=1e-4)


def test_spots_osc_corner_is_osc(log, tmp_path):
    corner = "--penalty osc --estimator diffusion --no-standardize".split()
    first = checkpoint(train(spot, tmp_path / "a", "--dataset", log, *corner))["agent"]
    flags = "--dataset", log, "--recipe", "paper", "--clone-steps", 0
    second = checkpoint(train(osc, tmp_path / "b", *flags))["agent"]
    assert all(torch.equal(first[key], second[key]) for key in first)
