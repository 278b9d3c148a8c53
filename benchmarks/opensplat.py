"""Runs a binary of WebODM/OpenSplat 1.2.0 on the CPU."""

import json
import os
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from lightsplat import SceneDataModule
from lightsplat.gaussians.initial import random_points


def run(binary: Path, capture: Path, options: Mapping[str, object]) -> tuple[list[float], str]:
    """The time at which each step's backward pass ended, and all that it printed."""
    command = [binary.resolve(), capture, "--cpu", *(x for pair in options.items() for x in pair)]
    with subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # Its own threads and torch's compete unless torch's sleep when idle.
        env=os.environ | {"OMP_WAIT_POLICY": "passive"},
    ) as process:
        assert process.stdout is not None
        lines = [(time.perf_counter(), line) for line in process.stdout]
    output = "".join(line for _, line in lines)
    if process.returncode:
        raise SystemExit(f"OpenSplat failed:\n{output[-2000:]}")
    return [at for at, line in lines if line.startswith("Step ")], output


def write_training_views(data: SceneDataModule, folder: Path) -> None:
    """The very pixels that lightsplat trains on, as a capture in the training frame."""
    frames = []
    for index, view in enumerate(data.train_views):
        Image.fromarray(view.image.numpy()).save(folder / f"{index}.png")
        pose = data.frame.viewmat_to_training(view.viewmat).inverse() * torch.tensor([1, -1, -1, 1])
        (fx, _, cx), (_, fy, cy), _ = view.K.tolist()
        lens = {"w": view.size[0], "h": view.size[1], "fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy}
        frames.append({"file_path": f"{index}.png", "transform_matrix": pose.tolist(), **lens})
    contents = {"camera_model": "OPENCV", "ply_file_path": "points.ply", "frames": frames}
    (folder / "transforms.json").write_text(json.dumps(contents))

    points, colors = data.frame.points_to_training(data.scene.points), data.scene.colors
    if not len(points):  # OpenSplat cannot do without, so it gets the ones that we guess
        depth, generator = data.scene.viewing_distance() / data.frame.scale, torch.Generator()
        points, colors = random_points(
            data.train_views, data.frame, depth, 20_000, generator, matched=True
        )
        colors = colors * 255
    rows = np.empty(len(points), [("point", "<f4", 3), ("color", "u1", 3)])
    rows["point"], rows["color"] = points.numpy(), colors.numpy()
    header = [
        *("ply", "format binary_little_endian 1.0", f"element vertex {len(rows)}"),
        *(f"property float {axis}" for axis in "xyz"),
        *(f"property uchar {channel}" for channel in ("red", "green", "blue")),
        "end_header\n",
    ]
    (folder / "points.ply").write_bytes("\n".join(header).encode() + rows.tobytes())
