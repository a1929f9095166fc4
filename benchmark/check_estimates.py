"""How well do the offline estimates of tools/evaluate.py rank policies? Ask the simulator.

python benchmark/check_estimates.py RUN [RUN ...] --env Pendulum-v1
"""

import sys
from pathlib import Path

sys.path[:0] = [str(ROOT := Path(__file__).parents[1]), str(ROOT / "algorithms")]

import numpy as np
import osc
import tyro
from scipy.stats import spearmanr

from benchmark import formats
from tools import evaluate


@osc.short_errors()
def main(argv: list[str] | None = None) -> None:
    args = tyro.cli(evaluate.Args, args=argv, description=__doc__)
    found = evaluate.common.find(args.runs)
    osc.require(args.env and len(found) > 2, "give --env, and three policies or more")
    estimates = evaluate.fit(found, args)[1]
    policies = [trained.script.load_policy(trained.folder) for trained in found]
    truths = [evaluate.returns(policy, str(args.env), args).mean() for policy in policies]
    rows = [["policy", "true return", "estimate", "±", "actions inside", "states inside"]]
    for trained, truth, e in zip(found, truths, estimates, strict=True):
        figures = (
            f"{truth:.4g}",
            f"{e.value:.4g}",
            f"{e.margin:.2g}",
            f"{e.inside:.0%}",
            f"{e.familiar:.0%}",
        )
        rows.append([str(trained.folder), *figures])
    pairs = np.c_[truths, [e.value for e in estimates]]
    sets = {"all the estimates": pairs, "the trusted ones": pairs[[e.trusted for e in estimates]]}
    notes = [
        f"Spearman's correlation of {name} ({len(x)}): {spearmanr(*x.T).statistic:.2f}"
        for name, x in sets.items()
        if len(x) > 2
    ]
    print(getattr(formats, args.format)(formats.Table("Estimates against the truth", rows, notes)))


if __name__ == "__main__":
    main()
