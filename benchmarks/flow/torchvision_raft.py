"""torchvision's RAFT, run in the peer's own environment.

Each line of input is a JSON list: the name of a method of `Peer`, then its arguments. Each is answered
by a line that holds the result.
"""

import json
import sys
import time

import numpy as np
import torch
from torchvision.models import optical_flow
from torchvision.models.optical_flow._utils import make_coords_grid, upsample_flow


class LastFlow(torch.nn.Module):
    """Takes frames as `FlowEstimator` does, and upsamples after the last iteration only."""

    def __init__(self, raft, iterations):
        super().__init__()
        self.raft, self.iterations = raft, iterations

    def forward(self, frame1, frame2):
        raft, (batch, height, width, _) = self.raft, frame1.shape
        rows, columns = -height % 8, -width % 8
        top, left = rows // 2, columns // 2
        frames = torch.cat([frame1, frame2]).permute(0, 3, 1, 2) / 127.5 - 1
        frames = torch.nn.functional.pad(frames, (left, columns - left, top, rows - top), "replicate")
        frames = frames.contiguous(memory_format=self.layout)
        raft.corr_block.build_pyramid(*raft.feature_encoder(frames).chunk(2))
        encoded, units = raft.context_encoder(frames[:batch]), raft.update_block.hidden_state_size
        hidden, context = encoded[:, :units].tanh(), encoded[:, units:].relu()
        ends = starts = make_coords_grid(batch, *hidden.shape[2:])
        for _ in range(self.iterations):
            samples = raft.corr_block.index_pyramid(centroids_coords=ends)
            hidden, correction = raft.update_block(hidden, context, samples, ends - starts)
            ends = ends + correction
        flow = upsample_flow(ends - starts, raft.mask_predictor and raft.mask_predictor(hidden))
        return flow[:, :, top : top + height, left : left + width].permute(0, 2, 3, 1)

    layout = torch.contiguous_format


class Peer:
    def make(self, size, weights=None):
        """Build a model from an .npz in torchvision's layout, or with every tensor random."""
        torch.manual_seed(0)
        self.raft = getattr(optical_flow, f"raft_{size}")().eval()
        state = self.raft.state_dict()
        for name, tensor in state.items():
            if tensor.ndim == 1:
                is_scale = name.endswith(("weight", "running_var"))
                tensor.uniform_(*((0.6, 1.4) if is_scale else (-0.1, 0.1)))
        if weights:
            self.raft.load_state_dict({name: torch.from_numpy(x) for name, x in np.load(weights).items()})
        self.optimizer = torch.optim.AdamW(self.raft.parameters(), 1e-5, weight_decay=1e-4, fused=True)

    def save(self, path):
        """Write the weights as .npz or .pth."""
        state = self.raft.state_dict()
        if path.endswith(".pth"):
            torch.save(state, path)
        else:
            np.savez(path, **{name: tensor.numpy() for name, tensor in state.items()})

    def read(self, path):
        """Take the arrays `frame1`, `frame2` and `truth` from an .npz."""
        self.frame1, self.frame2, self.truth = (
            torch.from_numpy(np.load(path)[name]) for name in ("frame1", "frame2", "truth")
        )

    def export(self, path):
        model = LastFlow(self.raft, 12).eval()
        names = {"input_names": ["frame1", "frame2"], "opset_version": 18}
        torch.onnx.export(model, (self.frame1, self.frame2), path, dynamo=False, **names)

    def infer(self, channels_last, path=None):
        """Return the seconds for one call, and save the flow if asked."""
        model = LastFlow(self.raft, 12).eval()
        model.layout = self._lay_out(channels_last)
        start = time.perf_counter()
        with torch.inference_mode():
            flow = model(self.frame1, self.frame2)
        seconds = time.perf_counter() - start
        if path:
            np.save(path, flow.numpy())
        return seconds

    def differentiate(self, iterations, path):
        """Save the unchanged model's flows in training, its loss, and the gradient of each weight."""
        flows, loss = self._backward(iterations, torch.contiguous_format)
        gradients = {name: weight.grad.numpy() for name, weight in self.raft.named_parameters()}
        np.savez(path, flows=torch.stack(flows, 1).permute(0, 1, 3, 4, 2).detach(), loss=loss, **gradients)

    def predict(self, iterations, path):
        """Save the unchanged model's last flow."""
        with torch.inference_mode():
            flow = self.raft.eval()(*self._frames(torch.contiguous_format), iterations)[-1]
        np.save(path, flow.permute(0, 2, 3, 1).numpy())

    def train(self, channels_last):
        """Take one step of the authors' recipe. Return its seconds and its loss."""
        layout = self._lay_out(channels_last)
        start = time.perf_counter()
        _, loss = self._backward(12, layout)
        torch.nn.utils.clip_grad_norm_(self.raft.parameters(), 1.0)
        self.optimizer.step()
        return time.perf_counter() - start, loss

    def _lay_out(self, channels_last):
        layout = torch.channels_last if channels_last else torch.contiguous_format
        self.raft.to(memory_format=layout)
        return layout

    def _frames(self, layout):
        frames = self.frame1, self.frame2
        return [(frame.permute(0, 3, 1, 2) / 127.5 - 1).contiguous(memory_format=layout) for frame in frames]

    def _backward(self, iterations, layout):
        self.raft.train().zero_grad()
        flows, truth = self.raft(*self._frames(layout), iterations), self.truth.permute(0, 3, 1, 2)
        valid = truth.norm(dim=1, keepdim=True) < 400
        loss = sum(0.8**age * ((flow - truth).abs() * valid).mean() for age, flow in enumerate(flows[::-1]))
        loss.backward()
        return flows, loss.item()


if __name__ == "__main__":
    peer = Peer()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(peer, method)(*arguments)), flush=True)
