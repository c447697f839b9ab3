"""Export of a model and its record's intervals as one ONNX file. Requires the `export` extra."""
