"""PyTorch's side of the training benchmarks. It runs in its own environment and answers JSON lines."""

import json
import sys

import numpy as np
import torch

from benchmarks.measure import clocked


class ConvGRU(torch.nn.Module):
    """The usual cell: three convolutions over the state and the input together."""

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        self.z, self.r, self.n = (
            torch.nn.Conv2d(filters + channels, filters, 3, padding=1) for _ in range(3)
        )

    def forward(self, clips: torch.Tensor) -> tuple[torch.Tensor]:
        h, outputs = clips.new_zeros(len(clips), self.z.out_channels, *clips.shape[2:4]), []
        for x in clips.permute(0, 1, 4, 2, 3).unbind(1):
            both = torch.cat([h, x], 1)
            z, r = torch.sigmoid(self.z(both)), torch.sigmoid(self.r(both))
            h = z * h + (1 - z) * torch.tanh(self.n(torch.cat([r * h, x], 1)))
            outputs.append(h)
        return (torch.stack(outputs, 1),)


def prepare(kind: str, shape: list[int], units: int, path: str):
    """Make a module and a batch, save them with the results, and return the ways to time a step."""
    x = torch.randn(*shape)
    if kind == "ConvGRU":
        module = ConvGRU(shape[-1], units)
        variants = [module, ConvGRU(shape[-1], units).to(memory_format=torch.channels_last)]
    else:
        module = getattr(torch.nn, kind)(shape[-1], units, batch_first=True)
        variants = [module]

    def step(module: torch.nn.Module) -> torch.Tensor:
        module.zero_grad()
        loss = module(x)[0].square().mean()
        loss.backward()
        return loss.detach()

    state = {f"state.{name}": value.numpy() for name, value in module.state_dict().items()}
    loss = step(module).numpy()
    norm = np.linalg.norm([float(p.grad.norm()) for p in module.parameters() if p.ndim > 1])
    np.savez(path, x=x.numpy(), loss=loss, norm=norm, **state)
    return [clocked(lambda variant=variant: step(variant)) for variant in variants]


if __name__ == "__main__":
    for line in sys.stdin:
        if request := json.loads(line):
            samplers = prepare(**request)
        print(0 if request else min(sample() for sample in samplers), flush=True)
