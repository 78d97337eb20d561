"""PyTorch's side of the training benchmarks. It runs in its own environment. See `steps.Peer`."""

import numpy as np
import torch

from benchmarks.measure import clocked, serve_requests


class Convolutional(torch.nn.Module):
    """The usual fast cell: the gates that can share a convolution over the input and the state do."""

    def __init__(self, kernel: np.ndarray, recurrent: np.ndarray, bias: np.ndarray) -> None:
        super().__init__()
        self.filters = filters = recurrent.shape[-2]
        whole = torch.tensor(np.concatenate([kernel, recurrent], 2).transpose(3, 2, 0, 1).copy())
        sizes = [4 * filters] if len(bias) == 4 * filters else [2 * filters, filters]
        self.parts = torch.nn.ModuleList(torch.nn.Conv2d(whole.shape[1], n, 3, padding=1) for n in sizes)
        for part, weight, own in zip(
            self.parts, whole.split(sizes), torch.tensor(bias).split(sizes), strict=True
        ):
            part.load_state_dict({"weight": weight, "bias": own})

    def forward(self, clips: torch.Tensor) -> tuple[torch.Tensor]:
        h = c = clips.new_zeros(len(clips), *clips.shape[2:4], self.filters).permute(0, 3, 1, 2)
        outputs = []
        for x in clips.permute(0, 1, 4, 2, 3).unbind(1):
            gates = self.parts[0](torch.cat([x, h], 1))
            if len(self.parts) == 1:
                i, f, g, o = gates.chunk(4, 1)
                c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                h = o.sigmoid() * c.tanh()
            else:
                z, r = gates.sigmoid().chunk(2, 1)
                h = torch.lerp(self.parts[1](torch.cat([x, r * h], 1)).tanh(), h, z)
            outputs.append(h)
        return (torch.stack(outputs),)


def dense(
    kind: str, kernel: np.ndarray, recurrent: np.ndarray, bias: np.ndarray, batch_first: bool
) -> torch.nn.Module:
    module = getattr(torch.nn, kind.removeprefix("Simple"))(
        len(kernel), len(recurrent), batch_first=batch_first
    )
    order = {"GRU": [1, 0, 2], "LSTM": [0, 1, 2, 3], "SimpleRNN": [0]}[kind]
    biases = bias if bias.ndim == 2 else (bias, 0 * bias)
    for parameter, array in zip(module.parameters(), (kernel, recurrent, *biases), strict=True):
        gates = np.split(array, len(order), -1)
        parameter.data = torch.tensor(np.concatenate([gates[i] for i in order], -1).T.copy())
    return module


def prepare(kind: str, path: str, to_input: bool):
    """Return the loss and the norm of the kernels' gradient, and a sampler for each way to run the step."""
    with np.load(path) as case:
        x, *weights = case.values()
    if kind.startswith("Conv"):
        variants = [
            (Convolutional(*weights).to(memory_format=f), x)
            for f in (torch.contiguous_format, torch.channels_last)
        ]
    else:
        variants = [(dense(kind, *weights, True), x), (dense(kind, *weights, False), x.swapaxes(0, 1).copy())]

    def step(module: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        module.zero_grad()
        x.grad = None
        loss = module(x)[0].square().mean()
        loss.backward()
        return loss.detach()

    pairs = [(module, torch.tensor(x, requires_grad=to_input)) for module, x in variants]
    loss = float(step(*pairs[0]))
    norm = np.linalg.norm([float(p.grad.norm()) for p in pairs[0][0].parameters() if p.ndim > 1])
    return [loss, float(norm)], [clocked(lambda pair=pair: step(*pair)) for pair in pairs]


if __name__ == "__main__":
    serve_requests(prepare)
