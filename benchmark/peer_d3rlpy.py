"""Time d3rlpy's TD3+BC. speed.py runs this with the Python of an environment that has d3rlpy.

python benchmark/peer_d3rlpy.py FILE.hdf5 UPDATES    # prints updates a second
"""

import sys
import time

import d3rlpy
import h5py
import torch


def updates_per_second(path: str, updates: int) -> float:
    torch.set_num_threads(1)
    with h5py.File(path) as file:
        keys = "observations", "actions", "rewards", "terminals", "timeouts"
        dataset = d3rlpy.dataset.MDPDataset(*(file[key][()] for key in keys))
    agent, start = d3rlpy.algos.TD3PlusBCConfig(batch_size=256).create(device="cpu"), 0.0
    agent.build_with_dataset(dataset)
    for step in range(-20, updates):
        start = time.perf_counter() if step == 0 else start
        agent.update(dataset.sample_transition_batch(256))
    return updates / (time.perf_counter() - start)


if __name__ == "__main__":
    print(updates_per_second(sys.argv[1], int(sys.argv[2])))
