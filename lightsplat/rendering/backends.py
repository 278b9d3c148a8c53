"""Which backend serves a call, and what each one takes."""

from typing import NamedTuple

import torch

from lightsplat.errors import InputError, UnsupportedError, require_choice
from lightsplat.rendering import gsplat_adapter, native, reference
from lightsplat.rendering.stages import Backend


class Capabilities(NamedTuple):
    stages: Backend
    devices: tuple[str, ...]
    dtypes: tuple[torch.dtype, ...]
    options: tuple[str, ...] = ()  # those of gsplat's options that not every backend has


# In order of preference.
BACKENDS = {
    "native": Capabilities(native, ("cpu",), (torch.float32,)),
    "gsplat": Capabilities(
        gsplat_adapter, ("cuda",), (torch.float32,), ("tile_size", "channel_chunk", "segmented")
    ),
    "reference": Capabilities(reference, ("cpu", "cuda"), (torch.float32, torch.float64)),
}


def choose_backend(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """Resolve "auto", and refuse a backend that cannot take `means` as it is."""
    require_choice("backend", name, ["auto", *BACKENDS])
    able = [key for key, b in BACKENDS.items() if device.type in b.devices and dtype in b.dtypes]
    if not able:
        raise UnsupportedError(
            f"`means` is on {device}, for which lightsplat has no renderer. Move the tensors to "
            'the CPU or to CUDA; with Lightning, pass `Trainer(accelerator="cpu")`.'
        )
    if name not in ("auto", *able):
        raise InputError(
            f"`means` is {dtype} on {device}, which backend={name!r} does not take. "
            f"Convert the tensors, or use backend={able[0]!r}."
        )
    return able[0] if name == "auto" else name
