"""Random experiments in real time, with what goes wrong at a beam line.

Every row carries the index of its particle or trigger, so each event can be held against the truth.
"""

from bisect import bisect_left
from dataclasses import dataclass, field

from tests.simulation.scripted import Readout, configure

NANOSECONDS = 10**9
# Particles come at least this far apart, so the gap unfolder gives one event for each.
APART_NS = 10_000
# By time, a silence is no outage in a spill of which it misses under 40 hits. It may touch two.
UNNOTICED_ROWS = 100


@dataclass
class Beam:
    by: str
    live: bool
    times: list  # of each particle, in seconds
    keys: list  # its true key
    sources: dict = field(default_factory=dict)
    sent: dict = field(default_factory=dict)  # by source: the particles that it has a row of
    absent: dict = field(default_factory=dict)  # by source: the particles during its outage
    faults: set = field(default_factory=set)  # a sound experiment has none

    def config(self, folder, rng):
        build = {"slice_size": f"{rng.choice([2, 100])} kB"}
        tables = {"build": build, "replicas": {"atp": rng.choice([1, 2])}}
        if self.by == "time":
            build["timeslice"] = rng.choice(["1 ms", "30 ms"])
            tables["unfolders"] = {"events": {"use": "gap", "gap": "100 ns"}}
        return configure(folder, self.by, self.sources, **tables)

    def found(self, run):
        """Each event's key, the sources that it names as missing, and its rows."""
        names, events = list(self.sources), run.table("events").to_pylist()
        return [
            (
                event["key"],
                event["missing"],
                [
                    (names[row["source"]], index_of(row))
                    for row in event.get("hits", event.get("fragments"))
                ],
            )
            for event in events
        ]


def index_of(row):
    return row["energy"] if "energy" in row else row["words"][0]


def spills(rng, longest_pause):
    """The times of the particles, and of the noise in the pauses between them."""
    beam, noise, now, rate = [], [], 0.05, rng.choice([150, 300])
    for spill in range(rng.randint(1, 3)):
        if spill:
            end = now + rng.uniform(0.3, longest_pause)
            while (now := now + 0.001 + rng.expovariate(rate / 40)) < end:
                noise.append(now)
            now = end + 0.001
        end = now + rng.uniform(0.7, 1.5)
        while now < end:
            beam.append(now := now + APART_NS / NANOSECONDS + rng.expovariate(rate))
    return beam, noise


def at_the_beam(rng, clock, undisturbed):
    """Only the time of arrival shows a wrap in a pause, and only if reading is `undisturbed`."""
    by, live = rng.choice(["time", "number"]), rng.random() < 0.7
    narrow_bits = rng.choice([31, 32]) if by == "time" else rng.choice([9, 10])
    wrap_seconds = 2**narrow_bits / NANOSECONDS if by == "time" else 4
    hidden_wraps = (live and undisturbed) or rng.random() < 0.3
    beam, noise = spills(rng, min(1.3 * wrap_seconds, 4) if hidden_wraps else 0.4 * wrap_seconds)
    noise = noise if by == "time" and rng.random() < 0.5 else []
    times, zero = (
        sorted(beam + noise),
        rng.choice([0, 1000]) * (NANOSECONDS if by == "time" else 70),
    )
    values = [zero + (int(t * NANOSECONDS) if by == "time" else i) for i, t in enumerate(times)]
    experiment = Beam(by, live, times, [value * (1000 if by == "time" else 1) for value in values])
    if by == "time" and hidden_wraps and not (live and undisturbed):
        experiment.faults.add("long pause")
    with_beam = [bisect_left(times, time) for time in beam]
    for place in range(rng.randint(2, 3)):
        name, bits = f"s{place}", rng.choice([narrow_bits, narrow_bits, 64]) if place else 64
        optional = by == "number" and place and rng.random() < 0.5
        sent = with_beam if place else list(range(len(times)))
        raw = dict(enumerate(values))
        fault = (
            rng.choice([*[None] * 5, "late start", "silence", "reset", "burst"]) if place else None
        )
        at = rng.randrange(len(sent) // 3, 2 * len(sent) // 3)
        if (
            fault == "late start"
            and times[sent[min(at + 40, len(sent) - 1)]] > times[sent[at]] + 0.4
        ):
            fault = None  # a source's first hits have to show its rate
        if fault in ("late start", "silence"):
            first = 0 if fault == "late start" else at
            stop = at if fault == "late start" else rng.randint(at + 1, len(sent))
            experiment.absent[name] = [] if optional else sent[first:stop]
            # An optional source may be quiet, but a counter shows that only beside others.
            seen = bits == 64 or (live and undisturbed) or 8 * (stop - first) < 2**bits
            sent, fault = sent[:first] + sent[stop:], None if optional and seen else fault
        elif fault == "reset" and bits < 64 and not 0.3 < values[sent[at]] / 2**bits % 1 < 0.7:
            fault = None  # a reset at about the moment of a wrap looks like an ordinary step
        elif fault == "reset":
            raw |= {i: values[i] - values[sent[at]] for i in sent[at:]}
        elif fault == "burst":
            flip, stuck = 2 ** (min(bits, 45) - 2), rng.random() < 0.5
            for i in sent[at : at + rng.choice([1, 2, 3, 12])]:
                raw[i] += flip * rng.choice([1] if stuck else [-1, 1])
        script = [
            Readout(raw[i] % 2 ** min(bits, 63), ((i,),), energy=i, at=times[i]) for i in sent
        ]
        keys = {"script": script, "bits": bits, "tick": "1 ns", "buffer": "2 MB"}
        keys |= {"buffer": "32 kB"} if by == "number" and not live else {}
        keys |= {"role": "optional"} if optional else {}
        keys |= {"clock": clock, "timeout": rng.choice(["1 s", "5 s"])} if live else {}
        experiment.sources[name], experiment.sent[name] = keys, sent
        experiment.faults |= {fault} - {None}
    return experiment
