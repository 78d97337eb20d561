"""Sequence models as LiteRT files of built-in operators."""

import re
from pathlib import Path
from typing import ClassVar

import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import Builder

from keras_gated.export import destination
from keras_gated.export.traced import Traced
from keras_gated.export.verify import NamedArrays, Reloaded
from keras_gated.tensors import dimensions


class LiteRtFile:
    """A `Format`."""

    name: ClassVar[str] = "LiteRT"

    @staticmethod
    def require(path: Path) -> None:
        destination.litert_file(path)

    def __init__(self, traced: Traced) -> None:
        self.traced = traced

    def write(self, path: Path, weights: str) -> None:
        traced, count, module = self.traced, len(self.traced.specs), tf.Module()

        def serve(*x: tf.Tensor) -> dict[str, tf.Tensor]:
            results = traced.call(x[:count], x[count:])
            for name in self._counted():  # LiteRT cannot hand over an empty tensor
                y = results[name]
                more = tf.maximum(1 - tf.shape(y)[1], 0)
                results[name] = tf.concat(
                    [y, tf.zeros([tf.shape(y)[0], more, *dimensions(y)[2:]], y.dtype)], 1
                )
            return results

        module.serve = tf.function(serve, traced.specs + traced.states, autograph=False)
        concrete = module.serve.get_concrete_function()
        module.captured = list(concrete.variables)
        converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], module)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        try:
            path.write_bytes(converter.convert())
        except Exception as error:  # the converter's own type is private
            missing = re.search(r"TF Select ops: (.*)|Custom ops: (.*)|error: (.*)", str(error))
            cause = next(filter(None, missing.groups())) if missing else str(error)
            raise ValueError(
                f"The model needs more than LiteRT's built-in operators: {cause[:300]}. Use `export_onnx`."
            ) from error

    def reload(self, path: Path) -> Reloaded:
        runner = Interpreter(model_content=path.read_bytes()).get_signature_runner()

        def run(feed: NamedArrays) -> NamedArrays:
            found = runner(**feed)
            return found | {y: found[y][:, : found[counts].max()] for y, counts in self._counted().items()}

        return run

    def _counted(self) -> dict[str, str]:
        """The outputs that may have no steps in a chunk, and the outputs that count their steps."""
        return {tensor.name: tensor.counts for tensor in self.traced.signature.outputs if tensor.counts}

    def seal(self, path: Path) -> None:
        model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
        for key, value in self.traced.signature.to_metadata().items():
            model.metadata = [*(model.metadata or ()), schema.MetadataT(key, len(model.buffers))]
            model.buffers.append(schema.BufferT(list(value.encode())))
        builder = Builder(path.stat().st_size)
        builder.Finish(model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
