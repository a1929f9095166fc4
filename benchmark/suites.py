"""The named experiments: which scripts run on which tasks, with which flags."""

from dataclasses import dataclass

ROBOTS, QUALITIES = ["halfcheetah", "hopper", "walker2d"], ["", "-replay", "-expert"]
GYM = [f"{robot}-medium{quality}" for robot in ROBOTS for quality in QUALITIES]
MAZES = ["antmaze-umaze", "antmaze-umaze-diverse"]
MAZES += [
    f"antmaze-{size}-{goals}" for size in ("medium", "large") for goals in ("play", "diverse")
]


@dataclass
class Suite:
    methods: dict[str, str]  # a folder's name: the script and its flags
    tasks: list[str]
    seeds: int
    rows: int | None = None  # if set, the suite always runs on stand-ins of this size
    stand_in: bool = False  # or on stand-ins of each task's own size


QUICK = "--steps 12_000 --eval-every 2_000 --eval-episodes 5"
SHORT = "--steps 30_000 --eval-episodes 20"
SMALL = "--steps 20_000 --width 64 --batch-size 64 --eval-every 10_000 --eval-episodes 50"
METHODS = {  # every script but the estimator-based ones, and what it needs at that size
    "bc": "bc",
    "bc_top": "bc --top 0.1",
    "dt": "dt --width 32 --context 5 --lr 1e-3 --warmup-steps 1_000",
    "bcq": "bcq --estimator-width 64",
    "brac_v": "brac --estimator-steps 3_000 --warmup-steps 2_000",
    "brac_p": "brac --estimator-steps 3_000 --warmup-steps 2_000 --form policy",
    "cql": "cql --actor-lr 3e-4",
    "iql": "iql",
    "td3_bc": "td3_bc",
    "rebrac": "rebrac",
    "bcol_sac": "bcol --budget 10",
    "bcol_td3": "bcol --budget 10 --version td3",
    "spqr_sac_n": "spqr --critics 6 --beta 0 1",
    "spqr_td3_bc": "spqr --critics 6 --beta 0 1 --host td3_bc",
}
SUITES = {
    "table1": Suite(
        {"osc": "osc --recipe paper", "spot": "spot", "td3_bc": "td3_bc"}, GYM + MAZES, 10
    ),
    "table2": Suite(
        {"osc": "osc_finetune --recipe paper", "spot": "spot --online-steps 1_000_000"}, MAZES, 8
    ),
    "sweeps": Suite(  # Fig. 4, around the preset λ = 0.4, α = 10, ε = 0.4
        {
            "lam": "osc --recipe paper --lam 0.01 0.1 0.4 1",
            "alpha": "osc --recipe paper --alpha 1 5 10 20",
            "eps": "osc --recipe paper --eps 0.1 0.4 0.8 1.6",
        },
        ["walker2d-medium"],
        3,
    ),
    "ablation": Suite(  # Fig. 5, all from one script, so that nothing else differs
        {
            f"{penalty}_{estimator}": f"spot --penalty {penalty} --estimator {estimator}"
            for penalty in ("osc", "spot")
            for estimator in ("diffusion", "cvae")
        },
        GYM,
        3,
    ),
    "auto": Suite(  # the test set of `auto`, whose 5,000 cloning updates count toward the 30,000
        {
            "osc": "osc --steps 25_000 --eval-episodes 20",
            "td3_bc": f"td3_bc {SHORT}",
            "rebrac": f"rebrac {SHORT} --batch-size 256 --actor-beta 0.01 0.05 --critic-beta 0.01",
        },
        ["walker2d-medium", "halfcheetah-medium-replay", "point-medium", "reactor"],
        3,
        stand_in=True,
    ),
    "methods": Suite(
        {
            name: line.replace(" ", f" {SMALL} ", 1) if " " in line else f"{line} {SMALL}"
            for name, line in METHODS.items()
        },
        ["pendulum"],
        3,
    ),
    "grid": Suite({name: name for name in ("osc_finetune", "osc", "spot", "td3_bc")}, ["grid"], 5),
    "quick": Suite(
        {
            "spot": f"spot {QUICK} --estimator-steps 3_000",
            "osc": f"osc {QUICK} --estimator-steps 3_000",
            "td3_bc": f"td3_bc {QUICK}",
        },
        ["halfcheetah-medium", "pendulum"],
        3,
        rows=100_000,
    ),
}
