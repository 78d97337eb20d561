"""Every private name of onnxruntime and uvicorn that the package uses."""
