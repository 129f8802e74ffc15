import numpy as np
import pytest

from daqmill.sources.sequence import check_sequence, checksums


@pytest.mark.parametrize("together", [1, 1000])
@pytest.mark.parametrize(
    ("sent", "bits", "lost", "copies"),
    [
        ([5, 6, 9], 16, 2, []),
        ([5, 4, 7, 6, 6, 8], 16, 0, [4]),
        ([65534, 65535, 65537], 16, 1, []),
        ([100, 101, 40_102, 40_103], 16, 40_000, []),
        ([*range(100), 300, 301], 8, 200, []),
        ([*range(50), 10**9, *range(51, 100)], 32, 0, []),
        ([*range(50), 70, *range(51, 60)], 32, 0, []),
        ([*range(500, 550), 3, *range(551, 560)], 32, 0, []),
        ([*range(50), 10**9, 10**9 + 1, *range(52, 100)], 32, 0, []),
        ([10**9, *range(1, 100)], 32, 0, []),
        ([7, *range(2**30, 2**30 + 40), *range(2**30 + 42, 2**30 + 60)], 32, 2, []),
        ([7, 2**30, 2**30 + 1], 32, 0, []),
        ([*range(50), 10**9], 32, 0, []),
        ([*range(50), 10**9, 10**9 + 1], 32, 0, []),
        ([*range(3000, 3050), *range(2**16 + 3, 2**16 + 30)], 16, 2, []),
        ([*range(50), 10**9, *range(53, 100)], 32, 2, []),
        ([0, *range(2, 99), 1, 99], 16, 0, []),
        ([4999, 5000, 2**24 + 2, 2**24 + 3], 24, 1, []),
        ([*range(40), 52, 53], 4, 12, []),
        ([4999, 5000, 2**16, 2**16 + 2], 16, 1, []),
        ([4999, 5000, 2**32 + 4, 2**32 + 5], 32, 3, []),
        *(([*range(100), *range(100 + n, 150 + n)], 8, n, []) for n in (240, 248, 254)),
        ([*range(100), *range(2**16 + 99, 2**16 + 150)], 16, 0, []),
        ([*range(50), *range(52, 100), *range(354, 400)], 8, 256, []),
        ([*range(500, 600), *range(2**16 + 595, 2**16 + 650)], 16, 2**16 - 5, []),
        ([*range(50), 256 + 51, *range(51, 99)], 8, 0, []),
        ([*range(50), 256 + 52, 256 + 53, *range(52, 99)], 8, 0, []),
        ([*range(50), 256 + 48, 256 + 49, *range(52, 99)], 8, 0, []),
        ([*range(12), *range(2**16 + 1, 2**16 + 20), 2**16 + 22, 2**16 + 23], 16, 2, []),
        ([*range(50), 256 + 53, 256 + 54, 512 + 54, 256 + 55, *range(54, 99)], 8, 0, []),
        ([*range(50), 256 + 49, *range(50, 60), *range(61, 99)], 8, 1, []),
        ([*range(50), 10**9, *range(50, 60), *range(61, 99)], 32, 1, []),
        ([*range(20), *range(21, 50), 256 + 49, *range(50, 99)], 8, 1, []),
        ([5, 4, *range(6, 60), *range(61, 99)], 16, 1, []),
        ([2**63 - 2, 2**63 - 1], 64, 0, []),
    ],
)
def test_numbers_may_wrap_repeat_overtake_and_restart(sent, bits, lost, copies, together):
    """`sent` tells the datagrams apart, and they carry only its low bits."""
    state, total, found = None, 0, []
    for at in range(0, len(sent), together):
        some = np.array(sent[at : at + together])
        more, twice, state = check_sequence(some & (2 ** min(bits, 63) - 1), some, bits, state)
        total, found = total + more, found + twice.tolist()
    assert (total, np.flatnonzero(found).tolist()) == (lost, copies)


def test_checksums_tell_the_order_of_bytes():
    data, starts = np.frombuffer(b"abcbacabc", np.uint8), np.array([0, 3, 6])
    first, swapped, same = checksums(data, starts, starts + 3)
    assert first == same != swapped
