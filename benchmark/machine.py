"""What the benchmark scripts need to know about where they run."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[1]
ALGORITHMS = (
    ROOT / "algorithms" if (ROOT / "algorithms").is_dir() else ROOT
)  # a clone, or installed


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def short(path: Path) -> str:
    """A path as a user here would type it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def script(algorithm: str) -> str:
    return short(ALGORITHMS / f"{algorithm}.py")


def scripts() -> list[str]:
    return sorted(path.stem for path in ALGORITHMS.glob("[a-z]*.py"))
