"""The padding hook that both peers use: sort by length, pad in small groups, pass the lengths."""

import base64
import json
import os

import numpy as np
import onnxruntime

GROUP = 4


class Padded:
    def __init__(self) -> None:
        path, self.input, self.lengths, self.width = json.loads(os.environ["PEER_MODEL"])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        self.session = onnxruntime.InferenceSession(path, options)

    def __call__(self, texts: list[str]) -> list[np.ndarray]:
        records = [
            np.frombuffer(base64.b64decode(text), np.float32).reshape(-1, self.width) for text in texts
        ]
        order, results = sorted(range(len(records)), key=lambda index: -len(records[index])), {}
        for start in range(0, len(order), GROUP):
            group = order[start : start + GROUP]
            lengths = np.array([len(records[index]) for index in group], np.int32)
            block = np.zeros((len(group), lengths[0], self.width), np.float32)
            for row, index in enumerate(group):
                block[row, : lengths[row]] = records[index]
            outputs = self.session.run(None, {self.input: block, self.lengths: lengths})[0]
            results.update(zip(group, outputs, strict=True))
        return [results[index] for index in range(len(records))]
