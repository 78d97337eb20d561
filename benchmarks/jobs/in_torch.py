"""The models in PyTorch, on batches of similar lengths, packed. It runs in the peer's own environment."""

import json
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks.jobs import tasks


def run(layer, x, lengths, state=None):
    outputs, last = layer(pack_padded_sequence(x, lengths, True, enforce_sorted=False), state)
    return pad_packed_sequence(outputs, True)[0], last


def attend(scores, values, lengths):
    return (
        scores.masked_fill(torch.arange(values.shape[1]) >= lengths[:, None, None], -1e9).softmax(-1) @ values
    )


class Text(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.rnn = nn.Embedding(tasks.WORDS, 64), nn.LSTM(64, 64, bidirectional=True)
        self.score = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 1, bias=False))
        self.head = nn.Linear(128, tasks.TOPICS)

    def forward(self, inputs, lengths):
        h = run(self.rnn, self.embed(inputs[0]), lengths[0])[0]
        return self.head(attend(self.score(h).mT, h, lengths[0])[:, 0])


class Speech(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.rnn = nn.Conv1d(tasks.SOUNDS, 96, 5, 2, 2), nn.GRU(96, 96, bidirectional=True)
        self.head = nn.Linear(192, tasks.LETTERS)

    def forward(self, inputs, lengths):
        return self.head(run(self.rnn, self.conv(inputs[0].mT).relu().mT, (lengths[0] + 1) // 2)[0])


class Translation(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embeds = nn.ModuleList(nn.Embedding(tasks.TOKENS, 64) for _ in range(2))
        self.encoder, self.decoder, self.head = nn.GRU(64, 128), nn.GRU(64, 128), nn.Linear(256, tasks.TOKENS)

    def forward(self, inputs, lengths):
        memory, last = run(self.encoder, self.embeds[0](inputs[0]), lengths[0])
        h = run(self.decoder, self.embeds[1](inputs[1]), lengths[1], last)[0]
        return self.head(torch.cat([h, attend(h @ memory.mT, memory, lengths[0])], -1))


def loss_of(task, scores, lengths, y):
    if task == "speech":
        logs = scores.log_softmax(-1).transpose(0, 1)
        return functional.ctc_loss(logs, y, (lengths[0] + 1) // 2, (y > 0).sum(1), reduction="sum") / len(y)
    return functional.cross_entropy(scores.flatten(0, -2), y.flatten(), ignore_index=0 if y.ndim > 1 else -1)


def tensors(records):
    for inputs, lengths, y in tasks.bucketed(records):
        yield list(map(torch.tensor, inputs)), list(map(torch.tensor, lengths)), torch.tensor(y).long()


def train(task: str) -> tuple[float, float]:
    """As `in_keras.train`."""
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    records, held_out = tasks.draw(task)
    start, random = time.perf_counter(), np.random.default_rng(0)
    model, batches = globals()[task.title()](), list(tensors(records))
    optimizer = torch.optim.Adam(model.parameters(), tasks.RATE, fused=True)
    for _ in range(tasks.EPOCHS[task]):
        for inputs, lengths, y in (batches[index] for index in random.permutation(len(batches))):
            optimizer.zero_grad()
            loss_of(task, model(inputs, lengths), lengths, y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        scores = [model(*next(tensors([record]))[:2])[0].numpy() for record in held_out]
    return seconds, tasks.accuracy(task, held_out, scores)


if __name__ == "__main__":
    print(json.dumps(train(sys.argv[1])))
