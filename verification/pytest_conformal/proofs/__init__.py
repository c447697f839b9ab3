"""Prove bounds on the outputs of an ONNX graph over boxes of inputs."""
