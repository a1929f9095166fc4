"""Judge and rank trained policies: in a simulator, or with none from the logs alone.

    python tools/evaluate.py RUN [RUN ...]

    python tools/evaluate.py RUN/seed0 --env Pendulum-v1 --video swing.gif

A run that was trained with a simulator is played in it. For any other, the figure is an estimate,
by fitted Q evaluation, beside the same estimate for the logged behaviour.
"""

import itertools
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

sys.path[:0] = [str(ROOT := Path(__file__).parents[1]), str(ROOT / "algorithms")]

import numpy as np
import osc
import torch
import tyro

from benchmark import formats
from benchmark.formats import Table
from tools import common, fqe, video


@dataclass
class Args:
    runs: tyro.conf.Positional[tuple[Path, ...]]  # run folders, seed folders, or folders of them
    env: str | None = None  # the simulator; by default the one that the runs were trained with
    offline: bool = False  # estimate from the logs even if there is a simulator
    episodes: int = 100  # to play, from the same starts for every policy
    budgets: tuple[int, ...] = ()  # for BCOL: starting budgets to try with the one trained model
    video: Path | None = None  # a .gif or .mp4 of the best policy's first episode
    dataset: str | None = None  # for estimates: the runs' data, if it has moved
    gamma: float = 0.99  # for estimates: the discount
    steps: int = 4_000  # for estimates: updates in each fit
    format: Literal["terminal", "markdown"] = "terminal"


def interval(values: np.ndarray) -> tuple[float, float]:
    """A 95% interval for the mean, from 2,000 resamples."""
    rng = np.random.default_rng(0)
    low, high = np.percentile(
        [rng.choice(values, len(values)).mean() for _ in range(2_000)], [2.5, 97.5]
    )
    return float(low), float(high)


def returns(policy: Any, env: str, args: Args) -> np.ndarray:
    starts = [osc.seed_of("evaluate", i) for i in range(args.episodes)]
    return np.array([outcome["return"] for outcome in osc.play(policy, env, starts)])


def simulate(found: list[common.Trained], env: str, args: Args) -> Table:
    camera = video.Camera(env, args.video) if args.video else None  # fails before the long part
    space, scored = osc.make_env(env).action_space, []
    for trained, budget in itertools.product(found, args.budgets or [None]):
        osc.require(
            budget is None or trained.result["algorithm"] == "bcol", "--budgets is for BCOL"
        )
        policy = trained.script.load_policy(trained.folder, *[budget] * (budget is not None))
        label = str(trained.folder) + f", budget {budget}" * (budget is not None)
        size = len(osc.load(trained.folder / "policy.pt")["low"])
        osc.require(space.shape == (size,), f"{label} gives {size} actions; {env} has {space}")
        scored.append((played := returns(policy, env, args), label, policy))
        osc.require(np.isfinite(played).all(), f"{label} got a return that is not finite")
    scored.sort(key=lambda entry: -entry[0].mean())
    rows = [["policy", "rank", "return", "95% interval", "worst episode"]]
    for rank, (played, label, _) in enumerate(scored, 1):
        span = "{:.5g} to {:.5g}".format(*interval(played))
        rows.append([label, str(rank), f"{played.mean():.5g}", span, f"{played.min():.5g}"])
    notes = [f"The mean of {args.episodes} episodes, from other starts than those of training."]
    if camera:
        camera.record(scored[0][2], osc.seed_of("evaluate", 0))
        notes.append(f"{args.video} shows {scored[0][1]}.")
    return Table(f"Returns in {env}", rows, notes)


def fit(found: list[common.Trained], args: Args) -> tuple[fqe.Judge, list[fqe.Estimate]]:
    policies = [trained.script.load_policy(trained.folder) for trained in found]
    for trained, policy in zip(found, policies, strict=True):
        name = trained.result["algorithm"]
        osc.require(not hasattr(policy, "reset"), f"a policy of {name}.py has memory: give --env")
        same = trained.result["data_sha256"] == found[0].result["data_sha256"]
        osc.require(same, f"{trained.folder} and {found[0].folder} were trained on different data")
    data, holdout = found[0].data(args.dataset)
    short = f"the log is too short for an estimate: {len(data.table):,} transitions"
    osc.require(len(data.table) >= osc.SHORT_LOG, f"{short}, of {osc.SHORT_LOG:,} needed")
    judge = fqe.Judge(data, holdout, args.gamma, args.steps)
    return judge, [judge.estimate(policy) for policy in policies]


def estimate(found: list[common.Trained], args: Args) -> Table:
    judge, fitted = fit(found, args)
    estimates = [(e, str(trained.folder)) for e, trained in zip(fitted, found, strict=True)]
    estimates.sort(key=lambda entry: entry[0].order())
    rows = [["policy", "rank", "estimate", "95% interval", "actions inside", "states inside", ""]]
    for rank, (e, name) in enumerate([*estimates, (judge.behaviour, "the logged behaviour")], 1):
        far, span = not e.trusted, f"{e.value - e.margin:.4g} to {e.value + e.margin:.4g}"
        place = "" if far or e is judge.behaviour else str(rank)
        remark = "too far from the data to trust" * far
        states = "" if e.familiar is None else f"{e.familiar:.0%}"
        rows.append([name, place, f"{e.value:.4g}", span, f"{e.inside:.0%}", states, remark])
    holdouts = {trained.result["config"]["holdout"] for trained in found}
    unseen = judge.episodic and len(holdouts) == 1 and 0 not in holdouts
    start = "the episodes' starts" if judge.episodic else "any logged state"
    seen = " and of the policies' training" if unseen else "; the policies may have seen it"
    notes = [
        f"These are estimates of the return from {start}, discounted by {args.gamma}.",
        "The interval covers the luck of the data and of the fit, but not the method's bias.",
        f"Actions are checked on data held out of the support's model{seen}.",
        "States are those that a model of the logs expects the policy to lead to.",
    ]
    return Table(f"Fitted Q evaluation on {judge.data.name}", rows, notes)


@osc.short_errors()
def main(argv: list[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv, description=__doc__)
    osc.require(args.runs, "name a run's folder")
    osc.require(
        args.episodes > 1 and args.steps > 0, "--episodes must be above 1, and --steps above 0"
    )
    osc.require(0 <= args.gamma < 1, "--gamma must be from 0 to below 1")
    torch.set_num_threads(1)
    found = common.find(args.runs)
    envs = {trained.env for trained in found}
    agreed = args.env or args.offline or len(envs) == 1
    osc.require(agreed, "the runs had different simulators: give --env, or --offline")
    env = None if args.offline else args.env or envs.pop()
    osc.require(env or not args.video, "--video needs a simulator: give --env")
    print(
        getattr(formats, args.format)(simulate(found, env, args) if env else estimate(found, args))
    )


if __name__ == "__main__":
    main()
