"""Edits that replace the model of a `Workspace` with an ONNX model."""

import onnx
import onnx.parser

LINEAR_BODY = "scaled = Mul(x, slope)\ny = Add(scaled, intercept)"


def make_onnx_model(inputs="float[N,1] x", body=LINEAR_BODY, opset=17, ir_version=9, **options):
    """`inputs` and `body` are in ONNX's text syntax. `options` are those of `onnx.save`."""
    text = f"""<ir_version: {ir_version}, opset_import: ["": {opset}]>
        model ({inputs}) => (float[N,1] y) <float slope = {{30}}, float intercept = {{10}}>
        {{ {body} }}"""

    def write_model(path):
        model = onnx.parser.parse_model(text)
        for tensor in model.graph.initializer:  # only raw data can be stored externally
            values = onnx.numpy_helper.to_array(tensor)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        onnx.save(model, path, **options)

    return {"./model.onnx": write_model, "model": {"onnx": "model.onnx"}}
