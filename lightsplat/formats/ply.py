"""The 3DGS PLY: binary, one vertex for each Gaussian.

Where float32 cannot hold the coordinates, they are stored about an origin, which a header line
records as `comment origin X Y Z`.
"""

import os
from collections.abc import Mapping
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightsplat._log import warn
from lightsplat.errors import InputError
from lightsplat.formats.mending import SH_REST_COUNTS

_MAX_HEADER_BYTES = 1 << 16
_BYTE_ORDERS = {"binary_little_endian": "<", "binary_big_endian": ">"}
_TYPES = {
    name: code
    for code, names in {
        "i1": "char int8",
        "u1": "uchar uint8",
        "i2": "short int16",
        "u2": "ushort uint16",
        "i4": "int int32",
        "u4": "uint uint32",
        "f4": "float float32",
        "f8": "double float64",
    }.items()
    for name in names.split()
}


def _columns(rest_count: int) -> dict[str, list[str]]:
    """The properties of each tensor, in the original trainer's order."""
    return {
        "means": ["x", "y", "z"],
        "normals": ["nx", "ny", "nz"],
        "sh0": [f"f_dc_{i}" for i in range(3)],
        "shN": [f"f_rest_{i}" for i in range(3 * rest_count)],  # all red, then green, then blue
        "opacities": ["opacity"],
        "scales": [f"scale_{i}" for i in range(3)],
        "quats": [f"rot_{i}" for i in range(4)],
    }


def _origin_if_needed(means: Tensor, log_scales: Tensor) -> Tensor | None:
    """The scene's centre, if rounding would move a typical Gaussian by a fiftieth of its size."""
    rounding = (means - means.float()).abs().amax(-1).median()
    if rounding <= 0.02 * log_scales.amax(-1).median().exp():
        return None
    center = means.median(0).values
    return center if (means - center).abs().amax(-1).median() < 0.01 * center.abs().max() else None


def write(file: BinaryIO, splats: Mapping[str, Tensor]) -> None:
    means, count = splats["means"], len(splats["means"])
    lines = ["ply", "format binary_little_endian 1.0"]
    origin = _origin_if_needed(means, splats["scales"])
    if origin is not None:
        means = means - origin
        coordinates = " ".join(map(repr, origin.tolist()))
        lines.append(f"comment origin {coordinates}")
        warn(
            "The scene is too far from zero for a PLY's float32 coordinates, so they are stored "
            f"about the origin {coordinates}. The header records it, and load_splats adds it back."
        )

    columns = _columns(splats["shN"].shape[1])
    lines.append(f"element vertex {count}")
    lines += [f"property float {name}" for names in columns.values() for name in names]
    file.write("\n".join([*lines, "end_header\n"]).encode("ascii"))
    tensors = {**splats, "means": means, "normals": torch.zeros(count, 3), "shN": splats["shN"].mT}
    rows = [tensors[key].reshape(count, len(names)).float() for key, names in columns.items()]
    file.write(torch.cat(rows, 1).numpy().astype("<f4", copy=False).data)


class _Header(NamedTuple):
    vertices: int
    dtype: np.dtype
    origin: list[float] | None


def _read_header(file: BinaryIO) -> _Header:
    start = file.read(_MAX_HEADER_BYTES)
    text, marker, rest = start.partition(b"\nend_header")
    if not start.startswith(b"ply") or not marker or b"\n" not in rest:
        raise InputError("it does not start with a PLY header. Export it again.")
    file.seek(len(text) + len(marker) + rest.index(b"\n") + 1)

    order, origin, elements, fields = None, None, [], []
    try:
        for line in text.decode("latin-1").split("\n"):
            match line.split():
                case ["format", name, _]:
                    order = _BYTE_ORDERS.get(name)
                case ["comment", "origin", x, y, z]:
                    origin = [float(x), float(y), float(z)]
                case ["element", name, count]:
                    elements.append((name, int(count)))
                case ["property", *kind, name] if len(elements) == 1:
                    fields.append((name, _TYPES[" ".join(kind)]))
        dtype = np.dtype([(name, f"{order or '<'}{code}") for name, code in fields])
    except (KeyError, ValueError) as error:
        raise InputError(f"its header is malformed ({error}). Export it again.") from error
    if order is None or not elements or elements[0][0] != "vertex" or elements[0][1] < 0:
        raise InputError("it is not a binary PLY that starts with vertices. Export it as one.")
    return _Header(elements[0][1], dtype, origin)


def read(file: BinaryIO) -> dict[str, Tensor]:
    count, dtype, origin = _read_header(file)
    present = dtype.names or ()
    rest_count, odd = divmod(sum(name.startswith("f_rest_") for name in present), 3)
    columns = _columns(rest_count)
    del columns["normals"]
    if missing := [name for names in columns.values() for name in names if name not in present]:
        raise InputError(f"it lacks {', '.join(missing)}. Give a file of splats, not of points.")
    if odd or rest_count not in SH_REST_COUNTS:
        raise InputError("its f_rest properties make no whole SH degree. Export it again.")
    held = (os.fstat(file.fileno()).st_size - file.tell()) // dtype.itemsize
    if held < count:
        raise InputError(f"it claims {count:,} Gaussians, but holds {held:,}. Copy it again.")

    vertices = np.frombuffer(file.read(count * dtype.itemsize), dtype)
    splats = {}
    for key, names in columns.items():
        values = np.empty((count, len(names)), np.float32)
        for column, name in enumerate(names):
            values[:, column] = vertices[name]
        splats[key] = torch.from_numpy(values)
    splats["opacities"] = splats["opacities"][:, 0]
    splats["sh0"] = splats["sh0"][:, None]
    splats["shN"] = splats["shN"].view(count, 3, rest_count).mT.contiguous()
    if origin is not None:
        splats["means"] = splats["means"].double() + torch.tensor(origin, dtype=torch.float64)
    return splats
