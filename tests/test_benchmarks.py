"""The benchmarks that users run on their own data. Nothing here is timed."""

import json
import sys
from pathlib import Path

from PIL import Image
from support.builds import attempt, run
from support.captures import write_capture
from support.scenes import ROOT
from support.training import small_data

from lightsplat import SceneDataModule


def benchmark(name):
    return sys.executable, ROOT / "benchmarks" / f"{name}.py"


def test_the_curves_are_measured_and_drawn():
    write_capture(Path("$a^$"), small_data().scene)
    output = run(*benchmark("curves"), "$a^$", "--downscale=1", "--steps", 5, 40, "--target=99")
    short, long = json.loads(Path("runs/bench/curves.json").read_text())["$a^$"]["lightsplat"]
    assert (short[0], long[0]) == (5, 40)
    assert long[2] > short[2] + 1
    assert "lightsplat does not reach 99.0 dB in" in output
    assert Image.open("runs/bench/curves.png").width > 100


def test_the_mipnerf360_protocol_runs_on_the_scenes_that_are_there():
    succeeded, output = attempt(*benchmark("mipnerf360"), ".")
    assert not succeeded
    assert "Unpack 360_v2.zip there" in output

    write_capture(Path("garden"), SceneDataModule().scene)
    output = run(*benchmark("mipnerf360"), ".", "trainer.max_steps=5")
    for recipe, published in (("default", "27.32 dB"), ("mcmc", "")):
        metrics = json.loads(
            Path("runs/bench/mipnerf360", recipe, "garden/metrics.json").read_text()
        )
        assert f"| garden | {metrics['psnr']:.2f} dB | {published} |" in output
    assert "only for all seven" in output
