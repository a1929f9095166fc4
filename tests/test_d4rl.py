"""D4RL by name, against a server on the loopback address."""

import csv
import functools
import hashlib
import http.server
import threading

import osc
import pytest
import torch
from helpers import SHARED, arrays, needs_shared, refusal, result, train, write

NAME = "hopper_medium-v2.hdf5"


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    """Two hosts' folders. The second has a small file whose hash stands for D4RL's."""
    for folder in "mirror", "gym_mujoco_v2":
        (tmp_path / "www" / folder).mkdir(parents=True)
    file = write(tmp_path / "www/gym_mujoco_v2" / NAME, arrays(200, 11, 3))
    monkeypatch.setitem(
        osc.D4RL_SHA256, "hopper-medium", hashlib.sha256(file.read_bytes()).hexdigest()
    )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "www")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(osc, "D4RL_HOSTS", [f"{url}/mirror", url + "/{folder}"])
        yield tmp_path / "www/mirror" / NAME, file
        server.shutdown()


def test_a_download_is_checked_kept_and_labelled(hosts, tmp_path):
    mirror, original = hosts
    mirror.write_bytes(original.read_bytes()[:-100])
    found = result(train(osc, tmp_path / "a", "--env", "hopper-medium-v2"))
    assert (found["dataset"], found["data_kind"]) == ("hopper-medium-v2", "D4RL")
    assert [path.name for path in (tmp_path / "d4rl").iterdir()] == [NAME]
    original.unlink()
    args, _ = osc.configure(["--env", "hopper-medium"])
    assert (args.recipe, args.lam, args.alpha, args.eps) == ("paper", (0.3,), (10,), (0.6,))
    assert (args.estimator_steps, args.steps, args.dropout) == (2_000_000, 4_000_000, 0.1)


def test_a_failed_download_says_what_to_do_and_leaves_nothing(hosts, tmp_path):
    hosts[1].write_bytes(b"not the file")
    message = refusal(train, osc, tmp_path / "a", "--env", "hopper-medium")
    assert all(part in message for part in (NAME, str(tmp_path / "d4rl"), "make demo", "hash"))
    assert not any((tmp_path / "d4rl").iterdir())
    assert not (tmp_path / "a").exists()


def test_a_cached_file_with_another_hash_is_not_taken_for_d4rl(hosts, tmp_path):
    (tmp_path / "d4rl").mkdir()
    write(tmp_path / "d4rl" / NAME, arrays(300, 11, 3))
    assert "pass it with --dataset" in refusal(train, osc, tmp_path / "a", "--env", "hopper-medium")


def test_a_long_paper_run_names_the_short_one(hosts, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(osc.Run, "advance", lambda *_: None)
    monkeypatch.setattr(osc.Stepper, "rehearse", lambda _: 0.003)
    osc.main(["--env", "hopper-medium", "--out", str(tmp_path / "a")])
    printed = capsys.readouterr().out
    assert "about 5:00:00" in printed
    assert "--env=hopper-medium --recipe auto" in printed


@needs_shared
def test_all_21_names_give_the_listed_url_and_hash(monkeypatch):
    with (SHARED / "d4rl_v2_checksums.tsv").open() as file:
        listed = list(csv.DictReader(file, delimiter="\t"))
    asked = []
    monkeypatch.setattr(osc, "D4RL_HOSTS", osc.D4RL_HOSTS[1:])
    monkeypatch.setattr(
        torch.hub,
        "download_url_to_file",
        lambda url, _, hash_prefix: asked.append((url, hash_prefix)),
    )
    for row in listed:
        assert osc.fetch_d4rl(osc.d4rl_task(row["dataset"])).name == row["file"]
    assert asked == [(row["url"], row["sha256"][:16]) for row in listed]
    assert len(asked) == len(osc.D4RL_SHA256) == 21
