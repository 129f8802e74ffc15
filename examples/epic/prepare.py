"""Makes what the example needs: the C++ library, the gains of two runs, and an ONNX model.

It needs a C++ compiler, and `pip install onnx onnxruntime`.
"""

import subprocess
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

HERE = Path(__file__).parent
CHANNELS = 64

subprocess.run(
    ["c++", "-O2", "-shared", "-fPIC", "shape.cpp", "-o", "libshape.so"], cwd=HERE, check=True
)

(HERE / "calibration").mkdir(exist_ok=True)
for run in 42, 43:
    gains = np.random.default_rng(run).normal(0.001, 0.00005, CHANNELS)
    np.save(HERE / "calibration" / f"gains-{run}.npy", gains)

# A logistic model with made-up weights stands in for a trained one. It favours narrow clusters.
graph = helper.make_graph(
    [
        helper.make_node("Gemm", ["features", "weights", "bias"], ["score"]),
        helper.make_node("Sigmoid", ["score"], ["photon"]),
    ],
    "photon",
    [helper.make_tensor_value_info("features", TensorProto.FLOAT, ["clusters", 2])],
    [helper.make_tensor_value_info("photon", TensorProto.FLOAT, ["clusters", 1])],
    [
        numpy_helper.from_array(np.array([[1], [-4]], np.float32), "weights"),
        numpy_helper.from_array(np.array([2], np.float32), "bias"),
    ],
)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
onnx.save(model, HERE / "photon.onnx")
