"""The laws that every run must keep. Each has an exception of its own."""

from collections import Counter

from tests.simulation.beam import UNNOTICED_ROWS, index_of


class LostSilently(AssertionError):
    """Every row that reached the host has a fate, and the counts balance."""


class NotExactlyOnce(AssertionError):
    """No fault of a service loses or repeats anything, or keeps the run from ending."""


class DistributionShows(AssertionError):
    """Events, their order and their numbers follow from the data alone."""


class AbsenceHidden(AssertionError):
    """An event that lacks a source names it."""


class MemoryUnbounded(AssertionError):
    """An SEB holds no more than its buffer."""


class StatusUntrue(AssertionError):
    """A complete run is exactly right, and a sound run is complete."""


def require(law, holds, detail=""):
    if not holds:
        raise law(detail)


def check_any_run(world, run):
    failure = world.exit.failure
    require(LostSilently if "do not balance" in failure else NotExactlyOnce, not failure, failure)
    require(NotExactlyOnce, not list(run.folder.glob("events*.part")), "a file is not whole")
    entries = run.table("events", columns=["entry"])["entry"].to_pylist()
    require(NotExactlyOnce, entries == list(range(len(entries))), "entries are lost or repeated")
    for name, source in run.summary["sources"].items():
        fates = sum(source[fate] for fate in ("built", "set_aside", "unclaimed", "after_end"))
        require(LostSilently, source["read"] == fates, f"{name}: {source}")
    for name, fullest in world.fullest.items():
        require(MemoryUnbounded, fullest <= 1.5 * world.config.buffer(name), name)
    untrue = (run.summary["status"] == "complete") == bool(run.summary["reasons"])
    require(StatusUntrue, not untrue, "the status does not follow from its reasons")


def check_scripted(experiment, run, stopped):
    found = experiment.found(run)
    truth = experiment.truth[: len(found)] if stopped else experiment.truth
    require(NotExactlyOnce, found == truth, "the events are not the true ones")
    if not stopped:
        causes = [aside["cause"] for aside in run.set_aside]
        require(LostSilently, causes == ["wild"] * experiment.wild, causes)
        unclaimed = sum(source["unclaimed"] for source in run.summary["sources"].values())
        require(LostSilently, unclaimed == experiment.unclaimed)


def check_beam(beam, run, stopped_at):
    events, summary = beam.found(run), run.summary
    built = Counter(row for _, _, rows in events for row in rows)
    aside = Counter((each["origin"], index_of(each["data"])) for each in run.set_aside)
    past_end = {
        (e["origin"], index_of(e["data"])) for e in run.set_aside if e["cause"] == "after_end"
    }
    require(NotExactlyOnce, max((built + aside).values(), default=1) == 1, "a row is repeated")
    due = {
        (name, i) for name, sent in beam.sent.items() for i in sent if beam.times[i] < stopped_at
    }
    require(LostSilently, not due - set(built + aside), "a row that was sent is in no file")
    kept = sum(source["after_end"] for source in summary["sources"].values())
    require(LostSilently, len(past_end) == kept, "rows past the end are not kept")

    wrong = [(key, rows) for key, _, rows in events if any(beam.keys[i] != key for _, i in rows)]
    if summary["status"] == "complete":
        require(StatusUntrue, not wrong, f"complete, but with wrong events: {wrong[:3]}")
        require(StatusUntrue, due <= set(built), "complete, but rows are in no event")
        keys = [key for key, _, _ in events]
        require(DistributionShows, keys == sorted(set(keys)), "events are split or out of order")
    require(StatusUntrue, beam.faults or summary["status"] == "complete", summary["reasons"])

    for name, during in (
        beam.absent.items() if not wrong and "long pause" not in beam.faults else ()
    ):
        lacking = [missing for _, missing, rows in events if rows[0][1] in during]
        unnamed = sum(name not in missing for missing in lacking)
        allowed = UNNOTICED_ROWS * (beam.by == "time")
        require(AbsenceHidden, unnamed <= allowed, f"{unnamed} events do not name {name}")
        noticed = len(lacking) <= allowed or summary["status"] == "degraded"
        require(StatusUntrue, noticed, f"complete, but {name} was silent")
