"""Film a policy in its simulator."""

import itertools
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import osc

from tools.common import need

INSTALL = "'imageio[ffmpeg]' pygame-ce"
MAX_FRAMES = 250  # a longer episode keeps every second frame, or third, and so on


class Camera:
    def __init__(self, name: str, path: Path) -> None:
        osc.require(path.suffix in (".gif", ".mp4"), f"--video {path} must end in .gif or .mp4")
        osc.require(not path.exists(), f"{path} exists: choose another --video")
        self.imageio, self.path = need("imageio.v3", INSTALL), path
        if path.suffix == ".mp4":
            need("imageio_ffmpeg", INSTALL)
        if sys.platform == "linux" and "DISPLAY" not in os.environ:
            os.environ.setdefault("MUJOCO_GL", "egl")
        self.env: Any = osc.make_env(name)
        osc.require("rgb_array" in self.env.metadata["render_modes"], f"{name} can't draw itself")
        self.scene = self.env.unwrapped
        self.scene.render_mode = "rgb_array"
        self.env.reset(seed=0)
        try:
            self.scene.render()
        except Exception as error:  # each graphics library fails in its own way
            hint = f"It may need `pip install {INSTALL}`, or with no screen, EGL (libegl1)"
            raise osc.InputError(f"{name} could not be drawn: {error}. {hint}") from None

    def record(self, policy: Any, seed: int) -> None:
        state, reward, every = self.env.reset(seed=seed)[0], 0.0, 1
        frames: list[Any] = []
        if remembers := hasattr(policy, "reset"):
            policy.reset()
        for step in itertools.count():
            if step % every == 0:
                frames.append(self.scene.render())
            if len(frames) > MAX_FRAMES:
                frames, every = frames[::2], 2 * every
            action = policy(state, reward) if remembers else policy(state)
            state, reward, terminated, truncated, _ = self.env.step(action)
            if terminated or truncated:
                break
        self.env.close()
        rate = self.env.metadata.get("render_fps", 30) / every
        gif = {"duration": max(20, 1000 / rate), "loop": 0}
        pace = gif if self.path.suffix == ".gif" else {"fps": rate, "macro_block_size": 2}
        content = self.imageio.imwrite(
            "<bytes>", np.stack(frames), extension=self.path.suffix, **pace
        )
        osc.write_whole(self.path, content)
