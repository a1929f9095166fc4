"""Run d3rlpy at our settings, with the Python of an environment that has it.

python benchmark/peer_d3rlpy.py FILE.hdf5 UPDATES --method IQL    # prints updates a second
python benchmark/peer_d3rlpy.py FILE.hdf5 20000 --method IQL --small --env Pendulum-v1 --seed 0

--small is the size of the `methods` suite. With --env it first prints the score, from the same 50
starts as our run of that seed.
"""

import argparse
import time
import zlib
from typing import Any

import d3rlpy
import gymnasium as gym
import h5py
import numpy as np
import torch
from d3rlpy import algos, optimizers, preprocessing


def configure(args: argparse.Namespace, span: float) -> Any:
    width, batch_size = (64, 64) if args.small else (256, 256)
    net = d3rlpy.models.VectorEncoderFactory([width] * (3 if args.method == "CQL" else 2))
    shared = {
        "batch_size": batch_size,
        "observation_scaler": preprocessing.StandardObservationScaler(),
    }
    shared["action_scaler"] = preprocessing.MinMaxActionScaler()
    if args.method == "BC":
        return algos.BCConfig(learning_rate=3e-4, encoder_factory=net, **shared)
    shared |= {"actor_encoder_factory": net, "critic_encoder_factory": net}
    shared |= {"actor_learning_rate": 3e-4, "critic_learning_rate": 3e-4}
    if args.method == "IQL":
        decay = optimizers.CosineAnnealingLRFactory(args.updates)
        return algos.IQLConfig(
            value_encoder_factory=net,
            actor_optim_factory=optimizers.AdamFactory(lr_scheduler_factory=decay),
            reward_scaler=preprocessing.MultiplyRewardScaler(1000 / span),
            **shared,
        )
    if args.method == "CQL":
        fixed = {"conservative_weight": 10, "alpha_learning_rate": 0}
        return algos.CQLConfig(temp_learning_rate=3e-4, **fixed, **shared)
    return algos.TD3PlusBCConfig(**shared)


def mean_return(agent: Any, name: str, seed: int) -> float:
    env, total = gym.make(name), 0.0
    for i in range(50):
        state, over = env.reset(seed=zlib.crc32(repr((seed, "eval", i)).encode()))[0], False
        while not over:
            state, reward, terminated, truncated, _ = env.step(agent.predict(state[None])[0])
            total, over = total + float(reward), terminated or truncated
    return total / 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("updates", type=int)
    parser.add_argument("--method", choices=["BC", "TD3+BC", "IQL", "CQL"], default="TD3+BC")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--env")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    d3rlpy.seed(args.seed)
    with h5py.File(args.file) as file:
        keys = "observations", "actions", "rewards", "terminals", "timeouts"
        dataset, about = (
            d3rlpy.dataset.MDPDataset(*(file[key][()] for key in keys)),
            dict(file.attrs),
        )
    span = float(np.ptp([episode.compute_return() for episode in dataset.episodes]))
    agent = configure(args, span).create(device="cpu")
    few = d3rlpy.dataset.create_infinite_replay_buffer(dataset.episodes[: None if args.env else 10])
    for scaler in agent.observation_scaler, agent.action_scaler:
        scaler.fit_with_transition_picker(few.episodes, few.transition_picker)
    agent.build_with_dataset(dataset)
    start = time.perf_counter()
    for step in range(0 if args.env else -20, args.updates):
        start = time.perf_counter() if step == 0 else start
        agent.update(dataset.sample_transition_batch(agent.batch_size))
    rate = args.updates / (time.perf_counter() - start)
    if args.env:
        low, high = about["ref_min_score"], about["ref_max_score"]
        score = 100 * (mean_return(agent, args.env, args.seed) - low) / (high - low)
        print(f"{args.method}, seed {args.seed}: score {score:.1f}")
    print(rate)


if __name__ == "__main__":
    main()
