"""Serves the model with LitServe: PORT WORKERS BATCH WAIT."""

import base64
import sys

import litserve
from padding import Padded


class Api(litserve.LitAPI):
    def setup(self, device):
        self.model = Padded()

    def decode_request(self, request):
        return request["x"]

    def batch(self, inputs):
        return inputs

    def predict(self, texts):
        return self.model(texts) if isinstance(texts, list) else self.model([texts])[0]

    def unbatch(self, outputs):
        return outputs

    def encode_response(self, output):
        return {"y": base64.b64encode(output).decode()}


if __name__ == "__main__":
    port, workers, batch = map(int, sys.argv[1:4])
    api = Api(max_batch_size=batch, batch_timeout=float(sys.argv[4]))
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=workers, fast_queue=True)
    server.run(
        host="127.0.0.1", port=port, num_api_servers=1, log_level="warning", generate_client_file=False
    )
