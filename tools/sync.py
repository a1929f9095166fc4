"""Copy each shared block of the algorithm files from its home to the files that name it.

    python tools/sync.py            # rewrite the copies
    python tools/sync.py --check    # only list those that differ, and fail if there are any

A block runs from `# >>> NAME` to `# <<< NAME`. A copy opens with `# >>> NAME, from HOME.py`.
"""

import argparse
import re
from pathlib import Path

BLOCK = re.compile(
    r"(?P<open>^ *# >>> (?P<name>[\w-]+)(, from (?P<home>\w+\.py))?\n)"
    r"(?P<body>.*?)(?P<close>^ *# <<< (?P=name)\n)",
    re.MULTILINE | re.DOTALL,
)


def synced(texts: dict[str, str]) -> dict[str, str]:
    """The files' texts, with every copy replaced by its home's version."""
    homes: dict[str, tuple[str, str]] = {}
    for file, text in texts.items():
        blocks = list(BLOCK.finditer(text))
        if len(re.findall(r"^ *# (?:>>>|<<<)", text, re.MULTILINE)) != 2 * len(blocks):
            raise SystemExit(f"error: {file} has a block marker with no partner")
        for block in blocks:
            if not block["home"]:
                if block["name"] in homes:
                    raise SystemExit(f"error: block {block['name']} has a second home in {file}")
                homes[block["name"]] = file, block["body"]

    def fill(block: re.Match[str]) -> str:
        home, body = homes.get(block["name"], (None, ""))
        if block["home"] not in (None, home):
            raise SystemExit(f"error: {block['home']} is not the home of block {block['name']}")
        return block["open"] + body + block["close"]

    return {file: BLOCK.sub(fill, text) for file, text in texts.items()}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "folder", nargs="?", type=Path, default=Path(__file__).parents[1] / "algorithms"
    )
    parser.add_argument("--check", action="store_true", help="change nothing")
    args = parser.parse_args(argv)
    texts = {path.name: path.read_text("utf-8") for path in sorted(args.folder.glob("*.py"))}
    stale = {file: text for file, text in synced(texts).items() if text != texts[file]}
    if args.check and stale:
        raise SystemExit(f"out of step with their homes: {', '.join(stale)}; run tools/sync.py")
    for file, text in stale.items():
        (args.folder / file).write_text(text, "utf-8", newline="\n")
        print(f"updated {file}")


if __name__ == "__main__":
    main()
