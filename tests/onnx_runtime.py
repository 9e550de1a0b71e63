"""Scoring of an Arrow table with a model's ONNX export, in onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa

from fuzzy_core.dataset.columns import to_float_array
from fuzzy_core.onnx_export import export_onnx


def create_session(content):
    onnx.checker.check_model(content, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def run_session(session, table):
    """Return the outputs by name. Dates are passed as days since 1970, and times as hours."""
    inputs = {}
    for graph_input in session.get_inputs():
        cells = table[graph_input.name].combine_chunks()
        if graph_input.type == "tensor(string)":
            values = np.array(cells.cast(pa.string()).fill_null("").to_pylist(), object)
        else:
            values = to_float_array(cells)
        inputs[graph_input.name] = values.reshape(-1, 1)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


def run_onnx(model, table):
    return run_session(create_session(export_onnx(model)), table)
