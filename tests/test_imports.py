"""Imports run one way, and private names of Keras and TensorFlow stay in `compat`."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A part may import only those before it.
ORDER = """compat common datasets plots cells loop layers analysis weights loading inspection tables training
    raft export __init__ demo""".split()  # noqa: SIM905


def imports(package):
    for path in (ROOT / package).rglob("*.py"):
        part = path.relative_to(ROOT / package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((part, prefix + alias.name) for alias in node.names)


def test_imports_run_one_way():
    inner = [
        (part, name.split(".")[1]) for part, name in imports("keras_gated") if name.startswith("keras_gated.")
    ]
    assert inner and [(a, b) for a, b in inner if ORDER.index(b) > ORDER.index(a)] == []


def test_private_modules_are_imported_in_one_place():
    hidden = ("keras.src", "tensorflow.python", "tensorflow.compiler")
    assert {part for part, name in imports("keras_gated") if name.startswith(hidden)} == {"compat"}
    hidden = ("onnxruntime.capi", "uvicorn.protocols")
    assert {part for part, name in imports("serving") if name.startswith(hidden)} == {"compat"}


def test_serving_imports_no_framework():
    assert not {name.split(".")[0] for _, name in imports("serving")} & {"tensorflow", "keras", "keras_gated"}


def test_the_kernel_needs_numpy_and_llvmlite_alone():
    found = {name.split(".")[0] for _, name in imports("gated_kernel")} - sys.stdlib_module_names
    assert found == {"gated_kernel", "llvmlite", "numpy"}


def test_the_kernel_s_parts_import_one_way():
    order = ["graph", "codegen", "runtime", "__init__"]
    inner = [
        (part, name.split(".")[1]) for part, name in imports("gated_kernel") if name.startswith("gated_")
    ]
    assert inner and [(a, b) for a, b in inner if order.index(b) > order.index(a)] == []


def test_a_missing_extra_is_named_where_it_is_needed(tmp_path):
    code = """if True:
        import sys
        sys.modules["farmhash"] = sys.modules["ai_edge_litert"] = None
        import keras, pytest, keras_gated as kg

        def model(buckets):
            lookup = keras.layers.StringLookup(vocabulary=["a"], num_oov_indices=buckets)
            layers = [keras.Input((None,), dtype="string"), lookup, keras.layers.Embedding(4, 2), kg.GRU(2)]
            return keras.Sequential(layers)

        kg.export_onnx(model(1), "one.onnx")
        with pytest.raises(ValueError, match="Install the `hashing` extra"):
            kg.export_onnx(model(2), "two.onnx")
        with pytest.raises(ImportError, match="its `litert` extra"):
            kg.export_litert(model(1), "one.tflite")
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
