"""Building the kernels again, and running tests on the result in another process."""

import os
import shutil
import subprocess
import sys

import pytest
import torch


def attempt(*command, **options):
    """Whether it succeeded, and all that it printed."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    return result.returncode == 0, result.stdout + result.stderr


def run(*command, **options):
    succeeded, output = attempt(*command, **options)
    assert succeeded, output[-6000:]
    return output


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer runtime")


def configuration(source, folder, *options):
    tools = ("-G", "Ninja", "-DCMAKE_CXX_COMPILER=g++", f"-DPython_EXECUTABLE={sys.executable}")
    return ("cmake", "-S", source, "-B", folder, *tools, *options)


def build(source, folder, *options):
    run(*configuration(source, folder, *options), env=os.environ | {"LIGHTSPLAT_CUDA": "0"})
    run("cmake", "--build", folder, "--parallel", torch.get_num_threads())
    return folder


def sanitised_pytest(cores, *arguments):
    """Runs pytest under AddressSanitizer, on the extension modules in the folder `cores`."""
    runtimes = [
        run("g++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")
    ]
    # Fresh memory is filled with NaN, so that reading it before writing it fails a test.
    poison = f"malloc_fill_byte=255:max_malloc_fill_size={2**26}"
    environment = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": f"detect_leaks=0:detect_stack_use_after_return=0:{poison}",
        "LIGHTSPLAT_TEST_CORES": str(cores),
    }
    options = ("-v", "--capture=sys", "-p", "no:cacheprovider")
    return attempt(sys.executable, "-m", "pytest", *options, *arguments, env=environment)
