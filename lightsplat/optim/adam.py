"""Adam in one pass through memory."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam as torch_adam

from lightsplat import _native
from lightsplat._native import cuda
from lightsplat.errors import InputError, UnsupportedError, require_number


class FusedAdam(torch.optim.Optimizer):
    """`torch.optim.Adam`'s update and state, without weight decay.

    Dense float32 tensors use the native kernel on the CPU, and on CUDA if the renderer does. All
    others use torch's.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        require_number("lr", lr, 0)
        require_number("eps", eps, 0)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise InputError(f"`betas` is {betas!r}. It must be two numbers from 0 to under 1.")
        super().__init__(params, {"lr": lr, "betas": tuple(betas), "eps": eps})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self._update(param, param.grad, group)
        return loss

    def _update(self, param: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        if grad.is_sparse:
            raise UnsupportedError("FusedAdam takes no sparse gradients. Use torch's SparseAdam.")
        state = self.state[param]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(param), torch.zeros_like(param)
        moments = state["exp_avg"], state["exp_avg_sq"]
        lr, (beta1, beta2), eps = float(group["lr"]), group["betas"], group["eps"]

        on_cuda = cuda.serves(param, *moments)
        if (on_cuda or _native.serves(param)) and all(t.is_contiguous() for t in (param, *moments)):
            state["step"] = state["step"].cpu()  # where reading it waits for nothing
            arrays = (param, _native.dense(grad), *moments)
            numbers = (lr, beta1, beta2, eps, state["step"].add_(1).item())
            if on_cuda:
                cuda.call("adam_update", param.device, *arrays, *numbers)
            else:
                _native.call("adam_update", *arrays, *numbers)
            # Autograd must learn of the write, to catch a stale graph as it does for torch's ops.
            torch.autograd.graph.increment_version(param)
            return

        fused = param.is_cuda and all(t.is_contiguous() for t in (param, grad, *moments))
        state["step"] = state["step"].to(param.device if fused else "cpu")
        torch_adam(
            *([param], [grad], [moments[0]], [moments[1]], [], [state["step"]]),
            fused=fused,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=lr,
            weight_decay=0.0,
            eps=eps,
            maximize=False,
        )
