"""Calibrated hits, the widths of their clusters from C++, and a score from an ONNX model."""

import ctypes
from pathlib import Path

import awkward as ak
import numpy as np

import daqmill


def gains(run, *, directory: Path):
    """The GeV that one count stands for, in each channel."""
    return np.load(directory / f"gains-{run}.npy")


@daqmill.factory
def calibrate(hits: ak.Array, gains) -> ak.Array:
    gain = ak.unflatten(gains[ak.flatten(hits.channel).to_numpy()], ak.num(hits))
    return ak.zip({"cellID": hits.channel, "energy": hits.energy * gain, "time": hits.time})


@daqmill.factory
class Widths:
    """Calls C++ once for all clusters of a batch. ctypes releases Python's lock meanwhile."""

    def __init__(self, *, library: Path):
        integers, doubles = (np.ctypeslib.ndpointer(t, flags="C") for t in (np.int64, np.float64))
        self.widths = ctypes.CDLL(str(library)).cluster_widths
        self.widths.argtypes = [ctypes.c_int64, integers, integers, doubles, doubles]
        self.widths.restype = None

    def __call__(self, groups: ak.Array, hits: ak.Array) -> ak.Array:
        members = ak.flatten(daqmill.linked(hits, groups.hits))  # a list of hits for each cluster
        cells, energies = (ak.flatten(members[name]).to_numpy() for name in ("cellID", "energy"))
        widths = np.empty(len(members))
        self.widths(len(members), ak.num(members).to_numpy(), cells, energies, widths)
        return ak.unflatten(widths, ak.num(groups))


@daqmill.factory
class Classify:
    """Gives each cluster its width, and the model's probability that it is a photon."""

    def __init__(self, *, model: Path):
        import onnxruntime  # Only the workers of this factory's pool need it.

        self.session = onnxruntime.InferenceSession(model)

    def __call__(self, groups: ak.Array, widths: ak.Array) -> ak.Array:
        features = np.stack([ak.flatten(x).to_numpy() for x in (groups.energy, widths)], axis=1)
        (photon,) = self.session.run(["photon"], {"features": features.astype(np.float32)})
        clusters = ak.with_field(groups, ak.unflatten(photon[:, 0], ak.num(groups)), "photon")
        return ak.with_field(clusters, widths, "shapeParameters")
