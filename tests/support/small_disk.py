"""A real file system that can be filled."""

import contextlib
import itertools
import subprocess

import pytest


class SmallDisk:
    def __init__(self, path):
        self.path = path

    def fill(self, files_too=False):
        """Leaves no block free. With `files_too`, not even an empty file can be made, as on a full ext4."""
        with contextlib.suppress(OSError), (self.path / "filler").open("ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        if files_too:
            with contextlib.suppress(OSError):
                for number in itertools.count():
                    (self.path / f"filler{number}").touch()

    def make_room(self):
        for filler in self.path.glob("filler*"):
            filler.unlink()


@contextlib.contextmanager
def small_disk(path):
    path.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m,nr_inodes=100", "tmpfs", path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("A tmpfs can't be mounted here.")
    try:
        yield SmallDisk(path)
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)
