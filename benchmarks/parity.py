"""Compare the native renderer with the float64 reference, on Gaussians trained on a capture.

python benchmarks/parity.py CAPTURE
"""

import argparse
from pathlib import Path

import torch
from quiet import quiet_trainer
from torch import Tensor

from lightsplat import SceneDataModule, SplatModule


def image_and_gradients(module: SplatModule, batch: dict, dtype: torch.dtype) -> dict[str, Tensor]:
    module.to(dtype)
    viewmat, K, photo = (batch[key].to(dtype) for key in ("viewmat", "K", "image"))
    inputs = dict(module.splats.items()) | {"viewmat": viewmat.detach().requires_grad_()}
    backend = "native" if dtype == torch.float32 else "reference"
    image = module.render(inputs["viewmat"], K, photo.shape[2], photo.shape[1], backend=backend)[0]
    # Squared error, because the sign in L1's gradient would flip on a rounding difference.
    gradients = torch.autograd.grad((image - photo).square().mean(), list(inputs.values()))
    return {"image": image.detach()} | dict(zip(inputs, gradients, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("capture", type=Path)
    parser.add_argument("--downscale", type=int, default=2)
    arguments = parser.parse_args()

    module, data = SplatModule(), SceneDataModule(arguments.capture, arguments.downscale)
    quiet_trainer(1000).fit(module, data)
    errors: dict[str, list[float]] = {}
    for batch in data.predict_dataloader():
        ours = image_and_gradients(module, batch, torch.float32)
        for name, truth in image_and_gradients(module, batch, torch.float64).items():
            errors.setdefault(name, []).append(float((ours[name] - truth).norm() / truth.norm()))

    print(f"{len(module.splats['means']):,} Gaussians; relative error over the held-out views\n")
    print("| | Median | Worst |\n|---|---|---|")
    for name, values in errors.items():
        print(f"| {name} | {torch.tensor(values).median():.1e} | {max(values):.1e} |")


if __name__ == "__main__":
    main()
