"""A factory that unpacks amplitudes, and a processor that finds the highest of the run."""

import json

import awkward as ak

import daqmill


@daqmill.factory
def amplitudes(fragments: ak.Array, *, pedestal: int = 0) -> ak.Array:
    """The amplitude of each word, which is its low twelve bits less the pedestal."""
    return ak.values_astype(ak.flatten(fragments.words, axis=2) & 0xFFF, int) - pedestal


@daqmill.processor
class Record:
    """A processor that finds the first event that has the highest amplitude of the run."""

    def begin(self, run):
        self.state = {"entry": None, "amplitude": float("-inf")}

    def parallel(self, amplitudes: ak.Array) -> ak.Array:
        return ak.max(amplitudes, axis=1, mask_identity=False)

    def ordered(self, highest: ak.Array, keys: ak.Array):
        best = ak.argmax(highest)
        if highest[best] > self.state["amplitude"]:
            self.state = {"entry": int(keys.entry[best]), "amplitude": int(highest[best])}

    def end(self, run):
        (run.folder / "record.json").write_text(json.dumps(self.state))
