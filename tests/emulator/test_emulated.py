"""The CUDA kernels' own source, run on the CPU by the shim under AddressSanitizer and UBSan."""

import re
import shutil
from pathlib import Path

import pytest
from support.builds import build, linux_only, needs, sanitised_pytest
from support.scenes import ROOT

pytestmark = [pytest.mark.emulated, needs("g++", "cmake", "ninja"), linux_only]

TESTS = ROOT / "tests"
ONE_RENDER = f"{TESTS}/rendering/test_parity.py::test_colours[native-emulated-classic-3]"

NO_BARRIER = ("tile_walk.cuh", "__syncthreads(); // the batch is whole", "")
SKIPPED_BARRIER = (
    "project.cu",
    "if constexpr (Degree >= 0) palette.load(g, drawn);",
    "if constexpr (Degree >= 0) if (row < setup.count) palette.load(g, drawn);",
)
ONE_TOO_FAR = ("tiles.cu", "if (row >= stamps.rows) return;", "if (row > stamps.rows) return;")


def emulate(*edits, checked=""):
    """Builds a copy of the sources. Only the files that differ from last time are compiled."""
    folder = ROOT / "build" / "emulated"
    for path in filter(Path.is_file, (ROOT / "csrc").rglob("*")):
        text, copy = path.read_text(), folder / path.relative_to(ROOT)
        for name, old, new in edits:
            if name == path.name:
                assert text.count(old) == 1
                text = text.replace(old, new)
        if not copy.exists() or copy.read_text() != text:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text)
    for copy in (folder / "csrc").rglob("*"):
        if not (ROOT / copy.relative_to(folder)).exists():
            shutil.rmtree(copy) if copy.is_dir() else copy.unlink(missing_ok=True)
    return build(TESTS / "emulator", folder, f"-DCSRC={folder}/csrc", f"-DCHECKED={checked}")


def assert_passes(cores, *tests, at_least):
    passed, report = sanitised_pytest(cores, *tests, "-k", "native-emulated")
    assert passed, report[-6000:]
    assert int(re.search(r"(\d+) passed", report)[1]) >= at_least


def failure_of(cores):
    passed, report = sanitised_pytest(cores, ONE_RENDER)
    assert not passed
    return report


def test_the_kernels_pass_the_cpus_tests_and_their_own():
    tests = (TESTS / "rendering", TESTS / "test_optim.py", TESTS / "cuda")
    assert_passes(emulate(), *tests, at_least=200)


def test_a_removed_barrier_is_caught():
    assert re.search("AssertionError|AddressSanitizer", failure_of(emulate(NO_BARRIER)))


def test_a_barrier_that_some_threads_skip_is_caught():
    assert "not all threads reach a barrier" in failure_of(emulate(SKIPPED_BARRIER))


def test_an_index_that_is_off_by_one_is_caught():
    assert re.search("heap-buffer-overflow(?s:.*)make_stamps", failure_of(emulate(ONE_TOO_FAR)))


def test_the_checked_build_names_the_kernel_and_the_gaussian():
    report = failure_of(emulate(ONE_TOO_FAR, checked="tiles"))
    assert "kernel make_stamps used index 300 of an array of 300, for Gaussian 150" in report


def test_the_checked_build_finds_nothing_wrong():
    tests = (TESTS / "rendering" / "test_parity.py", TESTS / "cuda" / "test_kernels.py")
    assert_passes(emulate(checked="."), *tests, at_least=55)
