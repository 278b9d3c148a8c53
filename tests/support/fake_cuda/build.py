"""Compiles the targets of tests/emulator. The fake device uses the one without sanitizers."""

import fcntl
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

_TESTS = Path(__file__).resolve().parents[2]
# CMake cannot use one folder for two versions of Python.
EMULATOR = _TESTS.parent / "build" / f"emulator-{sys.implementation.cache_tag}"
FOLDER = EMULATOR / "plain"


@contextmanager
def locked():
    """Several test processes may want the build folder at once."""
    EMULATOR.mkdir(parents=True, exist_ok=True)
    with (EMULATOR / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def compile_target(target, *options):
    """The folder that holds the module. Call it with the lock held."""
    tools = ("-G", "Ninja", "-DCMAKE_CXX_COMPILER=g++", f"-DPython_EXECUTABLE={sys.executable}")
    for arguments in (
        ["-S", _TESTS / "emulator", "-B", EMULATOR, *tools, *options],
        ["--build", EMULATOR, "--target", target],
    ):
        result = subprocess.run(["cmake", *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    return EMULATOR / target


@cache
def build(target="plain"):
    with locked():
        return compile_target(target)


if __name__ == "__main__":
    build()
