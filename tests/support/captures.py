"""Scenes written to disk as COLMAP text models."""

import dataclasses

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
