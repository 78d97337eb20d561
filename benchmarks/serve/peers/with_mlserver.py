"""The MLServer runtime for the model."""

import asyncio
import logging

import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse
from padding import Padded


class Runtime(MLModel):
    async def load(self):
        logging.getLogger("uvicorn.access").disabled = True
        self.model = Padded()
        return True

    async def predict(self, payload):
        outputs = np.stack(await asyncio.to_thread(self.model, list(payload.inputs[0].data)))
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", outputs)])
