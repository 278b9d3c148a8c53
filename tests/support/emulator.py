"""Sends CPU tensors through the CUDA wrappers, to the kernels as tests/emulator builds them."""

import torch

from lightsplat._native import cuda


def install(monkeypatch):
    monkeypatch.setattr(cuda, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(cuda, "_on_current_stream", lambda call, _, given: call((0, 0), *given))
    monkeypatch.setattr(cuda, "empty", _poisoned)


def _poisoned(device, *shape, dtype=torch.float32):
    """Every bit set: NaN as a float, and -1 as an index."""
    buffer = torch.empty(shape, dtype=dtype, device=device)
    buffer.view(-1).view(torch.uint8).fill_(255)
    return buffer
