"""What the default logging, and a viewer that nobody is connected to, add to a step.

python benchmarks/watching_overhead.py CAPTURE

Two runs of `lightsplat train` take turns, step by step. The plain one has no logger, pictures,
progress or viewer. Run it on a terminal to include the progress bar.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import lightning as L
from hydra import compose, initialize_config_module
from turns import print_difference

from lightsplat.cli._job import run

PLAIN = ["logger=none", "callbacks.renders=null", "trainer.enable_progress_bar=false"]
SETUPS = {"Default logging": [], "The same, and a viewer": ["callbacks=viewer"]}
_clocks: list[L.Callback] = []


def clock() -> L.Callback:
    return _clocks.pop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("capture", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    options = parser.parse_args()
    logging.getLogger("lightsplat").setLevel(logging.WARNING)

    def train(overrides: list[str], turns: L.Callback) -> None:
        with initialize_config_module("lightsplat.configs", version_base="1.3"):
            config = compose("train", [*overrides, f"+callbacks.clock._target_={__name__}.clock"])
        _clocks.append(turns)
        with tempfile.TemporaryDirectory() as folder:
            config.data.path, config.data.downscale = str(options.capture), 2
            config.out_dir, config.trainer.max_steps = folder, options.steps
            run(config)

    print("| | Plain step | It adds | Share |\n|---|---|---|---|")
    for name, extra in SETUPS.items():
        fits = (lambda turns: train(PLAIN, turns), lambda turns, extra=extra: train(extra, turns))
        print_difference(name, fits, first=5, steps=options.steps - 10)


if __name__ == "__main__":
    main()
