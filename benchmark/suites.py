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
