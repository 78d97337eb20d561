"""Runs in PyTorch's own environment: saves each module's state, input and output."""

import json
import sys

import numpy as np
import torch

torch.manual_seed(0)
for index, (kind, options) in enumerate(json.loads(sys.argv[1])):
    module, x = getattr(torch.nn, kind)(3, 5, batch_first=True, **options), torch.randn(2, 7, 3)
    state = {f"rnn.{name}": value.numpy() for name, value in module.state_dict().items()}
    np.savez(f"{sys.argv[2]}/{index}.npz", x=x.numpy(), y=module(x)[0].detach().numpy(), **state)
