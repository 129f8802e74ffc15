"""Fill Numba's cache with daqmill's kernels, so that a container starts without compiling."""

import pkgutil
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np

import daqmill

# The built-in algorithms compile for each set of field types that they meet. These are the types
# of `channel` and `energy` in the simulator and CoMPASS, and the usual ones of records.
FIELD_TYPES = ("u2", "u4")
WAVEFORM_TYPES = ("u1", "u2", "i2")  # Digitizers have 8 to 16 bits.
UNFOLDERS = (
    {"use": "gap", "gap": "100 ns"},
    {"use": "window", "inputs": {"seed": "a", "hits": "hits"}, "before": "1 us", "after": "1 us"},
)


def run_algorithms(directory: Path, kind: str, unfolder: dict[str, object]) -> None:
    fields = {"time": "u8"} | dict.fromkeys(("channel", "energy", "x", "y", "chip", "tot"), kind)
    hits = np.ones(100, list(fields.items()))
    hits["time"] = (np.arange(100) ^ 1) * 1000  # A little disorder makes the SEB sort them.
    hits["channel"] += np.arange(100, dtype=kind)  # `sort` has no work if they are all alike.
    source = {"format": "records", "fields": fields, "tick": "1 ns"}
    for name in "ab":
        hits.tofile(directory / name)
    factories = {
        "calibrated": {"use": "linear"},
        "ordered": {"use": "sort", "by": "channel"},
        "raw_clusters": {"use": "clusters"},
        "clusters": {"use": "clusters", "inputs": ["calibrated"]},
        "pixels": {"use": "pixel_clusters", "window": "100 ns"},
    }
    daqmill.run(
        {
            "output": str(directory / "out"),
            "build": {"by": "time"},
            "sources": {name: source | {"url": str(directory / name)} for name in "ab"},
            "unfolders": {"events": unfolder},
            "factories": factories,
            "triggers": {
                field: {"use": "multiplicity", "distinct": field, "at_least": 1}
                for field in ("source", "channel")
            },
            "folders": {"totals": {"use": "sum", "inputs": ["hits", *factories]}},
            "outputs": {"totals": {"format": "parquet", "level": "timeslice", "select": "all"}},
        }
    )


def run_spectroscopy(directory: Path, kind: str) -> None:
    """`kind` is the type of the samples and of the fields by which a channel table is searched."""
    fields = {"time": "u8", "channel": kind}
    hits = np.ones(100, [*fields.items(), ("samples", kind, 8)])
    hits["time"] = np.arange(100) * 1000
    for name in "ab":
        hits.tofile(directory / name)
    (directory / "map.csv").write_text("channel,detector,shield,gain\n1,0,0,0.5\n")
    source = {
        "format": "records",
        "tick": "1 ns",
        "fields": fields | {"samples": f"{kind}[8]"},
        "channels": str(directory / "map.csv"),
    }
    triangle = [[0, 0], [0, 1], [1, 0]]
    daqmill.run(
        {
            "output": str(directory / "out"),
            "build": {"by": "time"},
            "sources": {name: source | {"url": str(directory / name)} for name in "ab"},
            "unfolders": {"events": {"use": "coincidence", "window": "100 ns"}},
            "factories": {
                "shaped": {"use": "pulses", "baseline": 2, "rise": 2},
                "calibrated": {"use": "linear", "inputs": "shaped", "gain": "gain"},
                "clean": {"use": "suppress", "inputs": "calibrated", "by": "detector"},
                "added": {"use": "sum_by", "inputs": "clean", "by": "detector"},
            },
            "gates": {"low": {"x": "added.energy", "y": "added.amplitude", "polygon": triangle}},
            "triggers": {
                "low": {"use": "gate", "gate": "low"},
                "free": {"use": "veto", "source": "a", "after": "1 ns"},
            },
            "outputs": {"events": {"format": "root", "collections": "added", "select": "all"}},
        }
    )


def main() -> None:
    for module in pkgutil.walk_packages(daqmill.__path__, "daqmill."):
        if module.name not in ("daqmill.__main__", "daqmill.engine.verbs"):  # that needs pyverbs
            import_module(module.name)
    with tempfile.TemporaryDirectory() as directory:
        for kind in FIELD_TYPES:
            for unfolder in UNFOLDERS:
                run_algorithms(Path(directory), kind, unfolder)
        for kind in WAVEFORM_TYPES:
            run_spectroscopy(Path(directory), kind)


if __name__ == "__main__":
    main()
