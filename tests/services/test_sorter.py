"""The three steps from raw counters to keys, as functions of the rows alone."""

import random
from collections import Counter
from fractions import Fraction
from math import floor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daqmill.building.order import in_order
from daqmill.rows import END, START, Kind, Rows
from daqmill.services.seb.arrival import ChunkArrival
from daqmill.services.seb.buffer import RowBuffer
from daqmill.services.seb.sorter import ChunkPipeline, ReceivedChunk
from daqmill.sources.source import Chunk
from daqmill.wire import codec
from tests.simulation.scripted import Clock, Readout, configure


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sorter")


def steps_of(folder, by, keys, chunks, alone=True, restarts=False):
    """With `restarts`, each chunk goes to a new sorter, which has only the stored checkpoint."""
    config = configure(folder, by, {"a": keys} | ({} if alone else {"b": keys}))
    sorter, steps = ChunkPipeline(config, "a", 0, None), []
    sorter.start(None, 0, Fraction(1))
    for index, readouts in enumerate([*chunks, []]):
        chunk = Chunk(config.sources["a"].rows(readouts), index, index == len(chunks))
        steps.append(
            sorter.feed(ReceivedChunk(chunk, arrival=ChunkArrival(1) if "clock" in keys else None))
        )
        if restarts:
            sorter = ChunkPipeline(config, "a", 0, codec.decode(codec.encode(steps[-1].checkpoint)))
    return steps


def fates(steps):
    """Each row's key and fate, by the index that it carries; and what else the run gets to know."""
    found = []
    for step in steps:
        for run in step.blocks:
            index = run.words[run.data["start"]] if run.triggered else run.data["energy"]
            found += [
                (i, key, "built") for i, key in zip(index.tolist(), run.key.tolist(), strict=True)
            ]
        for aside in step.asides:
            for row in aside.data.to_list():
                found.append((row.get("energy", row.get("words", [0])[0]), row["key"], aside.cause))
    rates = steps[-1].rates
    return sorted(found), steps[-1].report, rates and rates.points.tolist()


def eventful_readings(rng, by, bits):
    """With disorder, blocks out of turn, pauses, resets, bursts of bad keys and scaler events."""
    step, value, values = (1 if by == "number" else rng.choice([10, 10**5, 10**8])), 0, []
    for _ in range(rng.randint(1, 6)):
        part = [
            value := value + rng.randint(1, 2 * step - 1) for _ in range(rng.choice([3, 40, 400]))
        ]
        match rng.randrange(7):
            case 0:
                rng.shuffle(part)
            case 1:
                part = part[::2] + part[1::2]
            case 2:
                value += rng.randrange(2 ** min(bits, 36))
            case 3:
                value = 0
            case 4:
                part += [rng.randrange(2 ** min(bits, 50)) for _ in range(rng.choice([1, 2, 12]))]
            case 5:
                part += [each ^ 1 << min(bits, 40) - 2 for each in part[-rng.choice([1, 2, 30]) :]]
        values += part
    kinds = [Kind.PHYSICS] * 30 + [Kind.SCALER]
    return [
        Readout(value % 2**bits, ((i,),) * rng.choice([1, 1, 2]), rng.choice(kinds), energy=i)
        for i, value in enumerate(values)
    ]


@given(
    st.sampled_from(["number", "time"]),
    st.sampled_from([16, 32, 64]),
    st.sampled_from([{}, {}, {"disorder": 0}, {"clock": Clock()}]),
    st.booleans(),
    st.integers(0, 2**32),
)
def test_cutting_the_same_rows_into_other_chunks_changes_nothing(
    folder, by, bits, keys, alone, seed
):
    rng, keys = random.Random(seed), keys | {"bits": bits, "tick": "1 ns"}
    script = eventful_readings(rng, by, bits)
    whole = fates(steps_of(folder, by, keys, [script], alone))
    assert len(whole[0]) == whole[1]["read"] >= len(script)
    for count, restarts in (3, True), (len(script) // 8, False):
        cuts = sorted(rng.choices(range(len(script) + 1), k=count))
        chunks = [script[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert fates(steps_of(folder, by, keys, chunks, alone, restarts)) == whole


@pytest.mark.parametrize("keys", [{}, {"disorder": "1 ms"}, {"clock": Clock()}])
@pytest.mark.parametrize(("count", "cut"), [(2, 201), (2, 202), (2, 200), (40, 220)])
@pytest.mark.parametrize("bad", [5 * 10**9, 2**50, -(10**11)])
def test_only_the_bad_time_stamps_of_a_burst_are_set_aside(folder, keys, count, cut, bad):
    times = [10**12 + 1000 * i + bad * (200 <= i < 200 + count) for i in range(1000 + count)]
    script = [Readout(time, energy=i) for i, time in enumerate(times)]
    found, report, _ = fates(
        steps_of(folder, "time", keys | {"tick": "1 ns"}, [script[:cut], script[cut:]])
    )
    assert [i for i, _, fate in found if fate != "built"] == list(range(200, 200 + count))
    assert all(key == 1000 * times[i] for i, key, fate in found if fate == "built")
    assert not report["outages"]


@pytest.mark.parametrize("bits", [47, 64])
@pytest.mark.parametrize("rates", [[1, 1], [1] * 16, [100, 1], [30, 10, 1]])
@pytest.mark.parametrize("block_seconds", [0.01, 3])
def test_a_board_that_sends_its_channels_in_blocks_is_sorted(folder, bits, rates, block_seconds):
    rng, block = random.Random(1), int(block_seconds * 1e9)
    times = [
        time
        for turn in range(4)
        for rate in rates
        for time in sorted(rng.sample(range(turn * block, (turn + 1) * block), 30 * rate))
    ]
    script = [Readout(time, energy=i) for i, time in enumerate(times)]
    found, report, _ = fates(steps_of(folder, "time", {"bits": bits, "tick": "1 ns"}, [script]))
    assert found == [(i, 1000 * time, "built") for i, time in enumerate(times)]
    assert not report["outages"]


@given(
    st.integers(0, 255),
    st.lists(st.lists(st.integers(0, 100), max_size=9), max_size=9),
    st.sampled_from([10, 16, 64]),
    st.sampled_from(["3 ps", "125/64 ps", "25/96 ps"]),
)
def test_rising_counters_are_unwrapped_and_scaled_exactly(folder, first, steps, bits, tick):
    value = first
    values = [[first], *([value := value + step for step in chunk] for chunk in steps)]
    chunks = [[Readout(value % 2**bits) for value in chunk] for chunk in values]
    done = steps_of(folder, "time", {"bits": bits, "tick": tick}, chunks)
    expected = [floor(value * Fraction(tick.split()[0])) for chunk in values for value in chunk]
    assert [key for step in done for run in step.blocks for key in run.key.tolist()] == expected


readouts = st.builds(
    Readout,
    st.one_of(st.integers(0, 300), st.integers(-(2**63), 2**63 - 1)),
    st.sampled_from([(), ((1,),), ((1,), (2, 3))]),
    st.sampled_from([Kind.PHYSICS] * 4 + [Kind.SCALER]),
)


@given(
    st.sampled_from(["number", "time"]),
    st.sampled_from([8, 32, 64]),
    st.sampled_from([None, 0]),
    st.booleans(),
    st.lists(st.lists(readouts, max_size=12), max_size=12),
)
def test_fuzz_whatever_the_keys_each_row_is_sorted_or_set_aside(
    folder, by, bits, disorder, alone, chunks
):
    keys = {"bits": bits, "disorder": disorder, "buffer": "8 kB", "tick": "125/64 ps"}
    watermark, rows = -END, Counter()
    for step in steps_of(folder, by, keys, chunks, alone):
        for run in step.blocks:
            assert watermark <= run.key[0] <= run.key[-1] < END
            assert run.key.tolist() == sorted(run.key.tolist())
        rows.update(built=sum(map(len, step.blocks)), aside=sum(len(a.data) for a in step.asides))
        assert rows.total() + sum(map(len, step.undecided)) == step.report["read"]
        assert step.watermark >= watermark
        watermark = step.watermark
    assert (step.undecided, watermark) == ([], END)


@pytest.mark.parametrize(
    ("by", "bits", "step", "short"),
    [("number", 16, 1, 100), ("number", 16, 1, 900), ("time", 32, 10**4, 10**7)],
)
def test_a_counter_that_leaps_to_zero_shortly_before_it_would_wrap(folder, by, bits, step, short):
    before, keys = [2**bits - short - step * i for i in range(999, -1, -1)], {"bits": bits}
    for lands_at, causes in (0, ["reset"]), (short // 2, []):
        values = [*before, *range(lands_at, lands_at + 500 * step, step)]
        script = [Readout(value, ((i,),), energy=i) for i, value in enumerate(values)]
        found, report, _ = fates(steps_of(folder, by, keys | {"tick": "1 ns"}, [script], False))
        assert [outage["cause"] for outage in report["outages"]] == causes
        assert [fate for *_, fate in found] == ["built"] * 1000 + (causes or ["built"]) * 500


def test_a_leap_to_zero_is_a_reset_although_max_gap_allows_a_pause_that_long(folder):
    script = [Readout(n, ((i,),)) for i, n in enumerate([*range(20_000, 21_000), *range(500)])]
    keys = {"bits": 16, "max_gap": 60_000}
    _, report, _ = fates(steps_of(folder, "number", keys, [script], False))
    assert [outage["cause"] for outage in report["outages"]] == ["reset"]


def live_steps(folder, reads):
    """A 9-bit trigger counter beside a wide one. A read is its true numbers and its arrival."""
    keys = {"bits": 9, "role": "optional", "clock": Clock()}
    config = configure(folder, "number", {"a": keys, "wide": {"clock": Clock()}})
    sorter, steps = ChunkPipeline(config, "a", 0, None), []
    sorter.start(None, 0, Fraction(2**64))
    for index, (numbers, arrival) in enumerate(reads):
        rows = config.sources["a"].rows([Readout(n % 512, ((n,),)) for n in numbers])
        chunk = Chunk(rows, index, index == len(reads) - 1)
        steps.append(sorter.feed(ReceivedChunk(chunk, arrival=arrival)))
    return steps


def spill(first, at, count=40, rate=200, quiet=2.0, old_news=None):
    """Reads at every 0.2 s. With `old_news`, the first knows of no recent key of the others."""
    for i in range(count):
        start, stop = first + i * rate // 5, first + (i + 1) * rate // 5
        earlier = stop - rate // 4 if i or old_news is None else old_news
        yield range(start, stop), ChunkArrival(at + i / 5, 0 if i else quiet, stop, earlier)


@pytest.mark.parametrize("wraps", [1, 3])
@pytest.mark.parametrize("before", [0, 10])
def test_rows_wait_for_fresh_news_if_old_news_leaves_several_counts_of_wraps(folder, before, wraps):
    first = 40 * before + 512 * wraps + 5
    reads = [*spill(0, 1, before), *spill(first, 20, 8, old_news=0), *spill(first + 320, 30, 8)]
    found, report, _ = fates(live_steps(folder, reads))
    assert found == [(n, n, "built") for numbers, _ in reads for n in numbers]
    assert not report["outages"]


def test_wraps_that_were_lacking_before_a_pause_are_not_put_down_to_the_pause(folder):
    reads = [*spill(520, 5, 3, quiet=0), *spill(640, 10)]  # its SEB began late too
    found, report, _ = fates(live_steps(folder, reads))
    [outage] = report["outages"]
    assert (outage["cause"], outage["first"], outage["last"]) == ("key unknown", 8, 639)
    assert all(key == n for n, key, _ in found if n >= 640)


def without_news(reads):
    return [(numbers, ChunkArrival(arrival.at, arrival.quiet)) for numbers, arrival in reads]


def test_wraps_that_passed_without_news_of_the_others_are_not_put_down_to_a_later_pause(folder):
    reads = [*spill(0, 1, 10), *without_news(spill(400 + 512, 6, 5)), *spill(600 + 512, 10)]
    _, report, _ = fates(live_steps(folder, reads))
    assert [(each["first"], each["last"]) for each in report["outages"]] == [(400, 1111)]


def test_wraps_that_no_gap_or_silence_accounts_for_are_an_outage(folder):
    reads = [*spill(0, 1, 10), *spill(400 + 512, 3, quiet=0)]
    _, report, _ = fates(live_steps(folder, reads))
    assert [(each["cause"], each["first"]) for each in report["outages"]] == [("key unknown", 400)]


def test_a_first_row_and_a_silence_soon_after_it_may_each_hide_a_wrap(folder):
    reads = [*without_news(spill(512, 3, 1)), *spill(552 + 512, 4)]
    reads[0] = range(512, 552), ChunkArrival(3, 2, 552, 0)
    found, report, _ = fates(live_steps(folder, reads))
    assert [each["cause"] for each in report["outages"]] == ["key unknown"]
    assert all(key == n for n, key, fate in found if fate == "built")


def test_rows_that_went_on_without_news_leave_the_counter_unconfirmed(folder):
    reads = [*spill(0, 1, 10), *without_news(spill(400 + 512, 6, 1))]
    assert [step.report["on_time"] for step in live_steps(folder, reads)[-2:]] == [True, False]


def test_rows_that_cannot_wait_for_the_clock_leave_the_counter_unconfirmed(folder):
    reads = [*spill(0, 1, 10), *spill(400 + 512, 6, 1, old_news=0)]
    assert [step.report["on_time"] for step in live_steps(folder, reads)[-2:]] == [True, False]


def test_a_step_without_a_read_gives_waiting_rows_no_keys(folder):
    """An SEB takes such a step after its spool, if the run needs no further rows."""
    keys = {"bits": 9, "role": "optional", "clock": Clock(), "buffer": "64 kB"}
    config = configure(folder, "number", {"a": keys, "wide": {"clock": Clock()}})
    sorter, rows = ChunkPipeline(config, "a", 0, None), config.sources["a"].rows
    sorter.start(None, 0, Fraction(2**64))
    # The clock has yet to place the rows after the pause, and the last rows have jumped.
    reads = [*spill(0, 1, 10), *spill(912, 6, 1, old_news=0)]
    reads.append(([*range(952, 1100), *range(1200, 1220)], ChunkArrival(6.1, 0, 1220, 900)))
    for numbers, arrival in reads:
        chunk = Chunk(rows([Readout(n % 512, ((n,) * 20,)) for n in numbers]), 0)
        before = sorter.feed(ReceivedChunk(chunk, arrival=arrival))
    after = sorter.feed(ReceivedChunk(Chunk(rows([]), 0)))
    assert fates([after])[0] == []
    assert sum(map(len, after.undecided)) == sum(map(len, before.undecided)) == 208


def test_a_counter_that_wraps_faster_than_news_comes_is_followed_and_left_unconfirmed(folder):
    reads = [*spill(0, 1, 15, rate=5000), *spill(15_000, 9, 15, rate=5000, old_news=15_000)]
    reads = [(numbers, at._replace(earlier_lead=max(at.earlier_lead, 0))) for numbers, at in reads]
    found, report, _ = fates(live_steps(folder, reads))
    assert found == [(n, n, "built") for n in range(30_000)]
    assert not (report["outages"] or report["on_time"])


@pytest.mark.parametrize("disorder", [5, 50_000])
def test_rows_are_put_in_stable_order_whether_near_or_far_from_their_places(disorder):
    key = (np.arange(20_000) + np.random.default_rng(1).integers(0, disorder, 20_000)) // 3
    rows = in_order(Rows(key, np.arange(20_000).view([("place", "i8")])))
    assert np.array_equal(rows.data["place"], np.argsort(key, kind="stable"))
    assert np.array_equal(rows.key, np.sort(key))


@pytest.mark.parametrize("jumps", [False, True])
def test_the_sort_window_leaves_room_in_the_buffer_for_another_read(folder, jumps):
    """A jump near the end of each chunk makes its last rows wait for the next one."""
    numbers = np.arange(2400) + 1000 * jumps * ((np.arange(2400) + 190) // 200)
    chunks = [
        [Readout(n, ((0,) * 40,)) for n in some] for some in numbers.reshape(-1, 200).tolist()
    ]
    steps = steps_of(folder, "number", {"script": [], "buffer": "170 kB"}, chunks)
    buffer, sizes = RowBuffer(10**6, False, [], START), []
    for step in steps[:-1]:
        buffer.add(step)
        buffer.flush(step.watermark)
        sizes.append(buffer.size)
    assert 85_000 < max(sizes) < 85_000 + max(sum(step.sizes) for step in steps[1:-1]) + 4000
