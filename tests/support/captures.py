"""Scenes written to disk as captures."""

import dataclasses
import json

import numpy as np
import torch
from PIL import Image
from scipy.spatial.transform import Rotation


def write_capture(folder, scene, *, camera=None, model_folder="sparse/0"):
    """`camera` is a line of cameras.txt without its id. It defaults to the first view's pinhole."""
    if camera is None:
        (height, width, _), K = scene.views[0].image.shape, scene.views[0].K
        camera = f"PINHOLE {width} {height} {_numbers(K[0, 0], K[1, 1], K[0, 2], K[1, 2])}"
    model = folder / model_folder
    model.mkdir(parents=True)
    (folder / "images").mkdir(exist_ok=True)
    (model / "cameras.txt").write_text(f"1 {camera}\n")

    lines = []
    for index, view in enumerate(reversed(scene.views), 1):  # ids need not follow names
        x, y, z, w = Rotation.from_matrix(view.viewmat[:3, :3].numpy()).as_quat()
        lines.append(f"{index} {_numbers(w, x, y, z, *view.viewmat[:3, 3])} 1 {view.name}.png\n\n")
        Image.fromarray(view.image.numpy()).save(folder / "images" / f"{view.name}.png")
    (model / "images.txt").write_text("".join(lines))
    points = zip(scene.points.tolist(), scene.colors.tolist(), strict=True)
    (model / "points3D.txt").write_text(
        "".join(f"{i} {_numbers(*p)} {r} {g} {b} 0\n" for i, (p, (r, g, b)) in enumerate(points, 1))
    )
    return folder


def write_transforms(folder, scene, edit=lambda contents: None, name="transforms.json"):
    """As nerfstudio does. `edit` may change the contents first."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    (width, height), K = scene.views[0].size, scene.views[0].K.tolist()
    contents = {"w": width, "h": height, "fl_x": K[0][0], "fl_y": K[1][1]}
    contents |= {"cx": K[0][2], "cy": K[1][2], "frames": []}
    for view in reversed(scene.views):
        pose = view.viewmat.inverse() * torch.tensor([1, -1, -1, 1])
        file = f"images/{view.name}.png"
        contents["frames"].append({"file_path": file, "transform_matrix": pose.tolist()})
        Image.fromarray(view.image.numpy()).save(folder / file)
    edit(contents)
    (folder / name).write_text(json.dumps(contents))
    return folder


def write_photos(folder):
    """Five, of three noisy walls at different depths, from a camera that slides sideways."""
    noise = np.random.default_rng(0).integers(0, 256, (3, 40, 140, 3), np.uint8)
    walls = [
        np.array(Image.fromarray(n).resize((560, 160), Image.Resampling.BICUBIC)) for n in noise
    ]
    folder.mkdir()
    for i in range(5):
        strips = [
            wall[:, i * shift :][:, :320] for wall, shift in zip(walls, (20, 50, 32), strict=True)
        ]
        Image.fromarray(np.vstack(strips)).save(folder / f"{i} é.png")


def write_points(path, points, colors, text=False):
    properties = [f"double {n}" for n in "xyz"] + [f"uchar {n}" for n in ("red", "green", "blue")]
    header = ["ply", f"format {'ascii' if text else 'binary_little_endian'} 1.0"]
    header += [f"element vertex {len(points)}", *(f"property {each}" for each in properties)]
    header += ["element face 0", "property list uchar int vertex_indices", "end_header\n"]
    rows = list(zip(points.tolist(), colors.tolist(), strict=True))
    body = np.array(rows, [("point", "<f8", 3), ("color", "u1", 3)]).tobytes()
    if text:
        body = "".join(f"{_numbers(*p)} {r} {g} {b}\n" for p, (r, g, b) in rows).encode()
    path.write_bytes("\n".join(header).encode() + body)


def assert_same_scene(loaded, scene, points=True):
    for ours, original in zip(loaded.views, scene.views, strict=True):
        assert torch.equal(ours.image, original.image)
        pairs = ((ours.viewmat, ours.K), (original.viewmat, original.K))
        torch.testing.assert_close(*pairs, atol=2e-6, rtol=0)
    if points:
        torch.testing.assert_close((loaded.points, loaded.colors), (scene.points, scene.colors))


def _numbers(*values):
    return " ".join(repr(float(value)) for value in values)


def moved(scene, scale=1.0, shift=0.0):
    """The same scene in other units, or about another origin."""
    views = []
    for view in scene.views:
        viewmat = view.viewmat.clone()
        rotation = Rotation.from_matrix(viewmat[:3, :3].numpy()).as_matrix()  # exactly orthogonal
        viewmat[:3, :3] = viewmat.new_tensor(rotation)
        viewmat[:3, 3] = viewmat[:3, 3] * scale - viewmat[:3, :3].sum(-1) * shift
        views.append(dataclasses.replace(view, viewmat=viewmat))
    return dataclasses.replace(scene, views=views, points=scene.points * scale + shift)
