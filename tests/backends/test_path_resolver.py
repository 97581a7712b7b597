"""`PathResolver` agrees with `os.path.realpath`, and reports the symlinks that a sandbox must keep."""

import os
import random
from pathlib import Path

import pytest

from crucible.backends.sandbox.path_resolver import PathResolver

NAMES = ("a", "b", "c", "link1", "link2", "link3", "..", "absent")


@pytest.mark.parametrize("seed", range(20))
def test_result_equals_realpath(tmp_path, seed):
    generator, root = random.Random(seed), tmp_path.resolve() / "1/2/3/4/5/6/7/8/9"
    directories = [root / name for name in ("", "a", "b", "a/b", "a/b/c")]
    for directory in directories:
        directory.mkdir(parents=True, exist_ok=True)
    for directory in directories:
        for index in (1, 2, 3):  # A symlink leads only to one with a lower index, so there is no loop.
            target = generator.choice(directories) / generator.choice(["", f"link{index - 1}"])
            relative_target = target.relative_to(directory, walk_up=True)
            (directory / f"link{index}").symlink_to(generator.choice([target, relative_target]))
    resolver = PathResolver()

    for _ in range(50):
        path = root.joinpath(*generator.choices(NAMES, k=generator.randint(0, 5)))
        assert resolver.resolve_path(path) == Path(os.path.realpath(path))


def test_every_followed_symlink_is_reported_at_its_real_location(tmp_path):
    root = tmp_path.resolve()
    (root / "real").mkdir()
    (root / "first").symlink_to("second")
    (root / "second").symlink_to(root / "real")
    (root / "real/program").symlink_to("../target")

    real_path, symlinks = PathResolver().trace_path(root / "first/program")

    assert real_path == root / "target"
    assert symlinks == [f"{root}/first", f"{root}/second", f"{root}/real/program"]


def test_symlink_loop_ends(tmp_path):
    (loop := tmp_path.resolve() / "loop").symlink_to("loop")

    assert PathResolver().resolve_path(loop) == loop
