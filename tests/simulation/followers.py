"""Random test beams: a trigger unit, detectors that follow it, and one that runs freely."""

from collections import Counter
from dataclasses import dataclass

from tests.simulation.experiments import shuffled, source
from tests.simulation.laws import LostSilently, NotExactlyOnce, StatusUntrue, require
from tests.simulation.scripted import Readout, configure

BEFORE, AFTER = 50, 120  # ns


@dataclass
class FollowedBeam:
    sources: dict
    truth: list
    without_trigger: Counter  # by follower
    sound: bool

    def config(self, folder, rng):
        """With a random choice of all that must not change the events."""
        window = {"use": "window", "before": f"{BEFORE} ns", "after": f"{AFTER} ns"}
        build = {
            "slice_size": f"{rng.choice([1, 2, 4, 100])} kB",
            "timeslice": f"{rng.choice([70, 1000, 4000])} ns",
        }
        return configure(
            folder,
            "time",
            self.sources,
            build=build,
            replicas={pool: rng.choice([1, 1, 2]) for pool in ["atp", "unfolder", "tap"]},
            unfolders={"events": window | {"inputs": {"seed": "tlu"}}},
        )

    def found(self, run):
        return [
            (
                event["key"],
                [row["number"] for row in event["tlu"]],
                [name for name in event["missing"] if name != "plane"],
                [(each["source"], each["time"], each["words"]) for each in event["fragments"]],
                [hit["time"] for hit in event["hits"]],
            )
            for event in run.table("events").to_pylist()
        ]

    def check(self, run, stopped):
        found = self.found(run)
        truth = self.truth[: len(found)] if stopped else self.truth
        require(NotExactlyOnce, found == truth, "the events are not the true ones")
        for name, keys in self.sources.items() if not stopped else ():
            counts = run.summary["sources"][name]
            if "follows" in keys:
                lacking = sum(name in missing for _, _, missing, _, _ in truth)
                require(LostSilently, counts["missing"] == lacking, name)
                require(LostSilently, counts["without_trigger"] == self.without_trigger[name], name)
        reasons = [each for each in run.summary["reasons"] if not each.startswith("plane")]
        require(StatusUntrue, stopped or self.sound == (not reasons), reasons)


def followed_beam(rng, clock=None):
    faulty, leader_bits = rng.random() < 0.6, rng.choice([12, 16, 32])
    first, now, triggers = rng.choice([1, 2**16 - 40, 2**24 - 90]), 1000, []
    for number in range(first, first + rng.randint(20, 300)):
        now += rng.choice([0, 1, 30, 400, 900])
        triggers.append((now, number))
    # The leader may lose single triggers, and more in a row than a follower's buffer holds.
    lost = {number for _, number in triggers[3:] if faulty and rng.random() < 0.03}
    if faulty and rng.random() < 0.4:
        start = rng.randrange(first + 5, triggers[-1][1])
        lost |= set(range(start, start + rng.choice([30, 200])))
        lost -= {start + 30, start + 31, start + 200, start + 201}
    # A jump is believed only if a neighbouring row agrees with it.
    lost |= {triggers[-1][1]} if triggers[-2][1] in lost else set()
    seen = [(time, number) for time, number in triggers if number not in lost]
    script = [Readout(time, number=number % 2**leader_bits) for time, number in seen]
    keys = {"tick": "1 ns", "numbered": True, "number_bits": leader_bits, "collection": "tlu"}
    sources = {"tlu": source(rng, script, clock, "25 us", **keys)}

    hits = sorted(rng.randrange(1000, now + 1) for _ in range(rng.randint(0, 150)))
    script = shuffled(rng, [Readout(time) for time in hits], rng.choice([0, 3]))
    sources["plane"] = source(rng, script, clock, "1 ms", tick="1 ns")

    fragments, missing, without_trigger = {}, {}, Counter()
    for index in range(2, rng.choice([3, 4])):
        name, script = f"strips{index}", []
        bits, offset = rng.choice([12, 15, 32]), rng.choice([0, 0, -3])
        role = rng.choice(["required", "required", "optional"])
        skips = 0.4 if role == "optional" else 0.05 * faulty
        last = rng.choice([len(triggers), len(triggers), len(triggers) // 2 if faulty else None])
        for place, (time, number) in enumerate(triggers):
            if rng.random() < skips or place >= (last or len(triggers)):
                missing.setdefault(number, []).extend([name] * (role == "required"))
                continue
            sizes = rng.choices([0, 1, 3, 9], k=rng.choice([0, 1, 1, 1, 2]))
            payloads = tuple(tuple(rng.getrandbits(32) for _ in range(size)) for size in sizes)
            script.append(Readout((number - offset) % 2**bits, payloads))
            fragments.setdefault(number, []).extend((index, 1000 * time, [*p]) for p in payloads)
            without_trigger[name] += (len(payloads) or 1) * (number in lost)
        keys = {"follows": "tlu", "role": role, "bits": bits, "offset": offset}
        sources[name] = source(rng, shuffled(rng, script, rng.choice([0, 3])), clock, 24, **keys)

    truth = [
        (
            1000 * time,
            [number % 2**leader_bits],
            missing.get(number, []),
            fragments.get(number, []),
            [1000 * hit for hit in hits if time - BEFORE <= hit <= time + AFTER],
        )
        for time, number in seen
    ]
    sound = not (without_trigger.total() or any(event[2] for event in truth))
    return FollowedBeam(sources, truth, without_trigger, sound)
