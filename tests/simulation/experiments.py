"""Random experiments, each with the events that it must give, worked out in plain Python."""

from dataclasses import dataclass, field, replace

from daqmill.rows import Kind
from tests.simulation.scripted import Readout, configure

GAP = 100


@dataclass
class Experiment:
    by: str
    sources: dict
    truth: list
    tables: dict = field(default_factory=dict)
    wild: int = 0
    unclaimed: int = 0

    def config(self, folder, rng):
        """With a random choice of all that must not change the events."""
        pools = ["atp"] if self.by == "number" else ["atp", "unfolder", "mapper"]
        build = {"slice_size": f"{rng.choice([1, 2, 4, 100])} kB"}
        if self.by == "time":
            build["timeslice"] = f"{rng.choice([70, 1000, 4000])} ns"
        replicas = {pool: rng.choice([1, 1, 2, 3]) for pool in [*pools, "tap"]}
        output = {"format": "arrow", "max_size": rng.choice(["10 kB", "1 GB", "1 GB"])}
        tables = {"build": build, "replicas": replicas, "outputs": {"events": output}}
        return configure(folder, self.by, self.sources, **tables, **self.tables)

    def found(self, run):
        events = run.table("events").to_pylist()
        if self.by == "time":
            return [
                (e["key"], [(h["time"], h["source"], h["energy"]) for h in e["hits"]], e["total"])
                for e in events
            ]
        return [
            (e["key"], e["kind"], e["missing"], [(f["source"], f["words"]) for f in e["fragments"]])
            for e in events
        ]


def shuffled(rng, readouts, width):
    places = [index + rng.uniform(0, width) for index in range(len(readouts))]
    return [readouts[i] for i in sorted(range(len(readouts)), key=places.__getitem__)]


def source(rng, script, clock, disorder, **keys):
    """A file or, sometimes, a live source that sends the script within two seconds."""
    keys["buffer"] = rng.choice(["16 kB", "24 kB", "1 MB"])
    if clock is None or rng.random() < 0.7:
        return keys | {"script": script} | ({"disorder": disorder} if rng.random() < 0.3 else {})
    script = [replace(readout, at=2 * i / len(script)) for i, readout in enumerate(script)]
    keys["buffer"] = rng.choice(["128 kB", "1 MB"])  # many small chunks cost more than their rows
    return keys | {"script": script, "clock": clock, "disorder": disorder, "timeout": "1 h"}


def by_number(rng, clock=None):
    names = [f"s{i}" for i in range(rng.randint(1, 3))]
    roles = ["required", *(rng.choice(["required", "required", "optional"]) for _ in names[1:])]
    roles[0] = rng.choice(["required", "required", "level1"])
    first, count = rng.choice([1, 2**16 - 40, 2**24 - 90]), rng.randint(20, 160)
    scalers = {n for n in range(first + 8, first + count) if rng.random() < 0.03}
    seen, sources, wild = {}, {}, 0
    for index, name in enumerate(names):
        bits, offset = rng.choice([15, 16, 24, 32]) if index else 32, rng.choice([0, 0, -3])
        script = []
        for number in range(first, first + count):
            if rng.random() < (0.5 if roles[index] == "optional" else 0.05):
                continue
            sizes = rng.choices([0, 1, 3, 9], k=rng.choice([0, 1, 1, 1, 2]))
            payloads = tuple(tuple(rng.getrandbits(32) for _ in range(size)) for size in sizes)
            kind = Kind.SCALER if number in scalers else Kind.PHYSICS
            script.append(Readout((number - offset) % 2**bits, payloads, kind))
            seen.setdefault(number, {})[index] = payloads
        script = shuffled(rng, script, rng.choice([0, 3]))
        if rng.random() < 0.2 and len(script) > 12:
            at = rng.randrange(5, len(script) - 5)
            script.insert(at, Readout((script[at].key + 9999) % 2**bits))
            wild += 1
        keys = {"role": roles[index], "bits": bits, "offset": offset}
        sources[name] = source(rng, script, clock, 24, **keys)
    truth, unclaimed = [], 0
    for number, present in sorted(seen.items()):
        if roles[0] == "level1" and 0 not in present and number not in scalers:
            unclaimed += sum(len(payloads) or 1 for payloads in present.values())
            continue
        expected = [] if number in scalers else [i for i, r in enumerate(roles) if r != "optional"]
        missing = [names[index] for index in expected if index not in present]
        fragments = [(i, list(words)) for i in sorted(present) for words in present[i]]
        truth.append((number, "scaler" if number in scalers else "physics", missing, fragments))
    return Experiment("number", sources, truth, wild=wild, unclaimed=unclaimed)


def by_time(rng, clock=None):
    names, hits, now = (
        [f"s{i}" for i in range(rng.randint(1, 3))],
        [],
        rng.choice([0, 2**30 - 9000]),
    )
    for _ in range(rng.randint(20, 250)):
        now += rng.choice([1, 30, GAP, GAP + 1, 400, 900])
        hits.append((now, rng.randrange(len(names)), rng.randrange(4096)))
    sources = {}
    for index, name in enumerate(names):
        bits, offset = rng.choice([30, 40]) if index else 40, rng.choice([0, -58])
        own = [Readout((t - offset) % 2**bits, energy=e) for t, i, e in hits if i == index]
        keys = {"tick": "1 ns", "bits": bits, "offset": f"{offset} ns"}
        script = shuffled(rng, own, rng.choice([0, 3]))
        # These clocks stand nearly still. The experiments at the beam have live ones that wrap.
        sources[name] = source(rng, script, clock if bits == 40 else None, "25 us", **keys)
    events = []
    for index, (time, source_index, energy) in enumerate(hits):
        if not index or time - hits[index - 1][0] > GAP:
            events.append([])
        events[-1].append((1000 * time, source_index, energy))
    truth = [(event[0][0], event, sum(hit[2] for hit in event)) for event in events]
    tables = {
        "unfolders": {"events": {"use": "gap", "gap": f"{GAP} ns", "reach": "3 us"}},
        "factories": {"total": {"use": "tests.simulation.analysis:total"}},
    }
    return Experiment("time", sources, truth, tables)
