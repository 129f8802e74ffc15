import ctypes
import ctypes.util

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from daqmill.formats.prdf.lzo import pack_1x, unpack_1c, unpack_1x, unpack_2a
from tests.sources.reading import mangled

LIBRARY = ctypes.util.find_library("lzo2")
needs_library = pytest.mark.skipif(not LIBRARY, reason="liblzo2 is not installed")


@st.composite
def contents(draw):
    """Literal runs and repeats, of all the lengths and distances that have their own codes."""
    random, data = np.random.default_rng(draw(st.integers(0, 999))), b""
    sizes = st.integers(1, 12) | st.integers(1, 600) | st.sampled_from([2048, 16384, 33000, 49151])
    for _ in range(draw(st.integers(0, 8))):
        data += random.integers(0, draw(st.sampled_from([30, 256])), draw(sizes), "u1").tobytes()
        data += data[-draw(sizes) :][: draw(sizes)]
    return data


def real(function, data, room):
    out, size = ctypes.create_string_buffer(room), ctypes.c_size_t(room)
    memory = ctypes.create_string_buffer(1 << 20)
    call = getattr(ctypes.CDLL(LIBRARY), function)
    assert call(data, ctypes.c_size_t(len(data)), out, ctypes.byref(size), memory) == 0
    return out.raw[: size.value]


def packed(data):
    return pack_1x(np.frombuffer(data, np.uint8)).tobytes()


def unpacked(unpack, stream, room):
    out = np.empty(room, np.uint8)
    filled, whole = unpack(np.frombuffer(stream, np.uint8), out)
    return out[:filled].tobytes(), whole


@given(contents())
@example(bytes(100_000))
def test_what_is_packed_unpacks(data):
    assert unpacked(unpack_1x, packed(data), len(data)) == (data, True)


@needs_library
@given(contents())
def test_the_real_library_unpacks_what_we_pack(data):
    assert real("lzo1x_decompress_safe", packed(data), len(data)) == data


@needs_library
@pytest.mark.parametrize(
    ("packer", "unpack"),
    [
        ("lzo1x_1", unpack_1x),
        ("lzo1x_999", unpack_1x),
        ("lzo1c_1", unpack_1c),
        ("lzo1c_999", unpack_1c),
        ("lzo2a_999", unpack_2a),
    ],
)
@given(data=contents().filter(len))
def test_we_unpack_what_the_real_library_packs(packer, unpack, data):
    stream = real(f"{packer}_compress", data, 2 * len(data) + 99)
    assert unpacked(unpack, stream, len(data)) == (data, True)
    for cut, room in (stream[: len(stream) // 2], len(data)), (stream, len(data) - 1):
        part, whole = unpacked(unpack, cut, room)
        assert data.startswith(part) and not whole


@pytest.mark.parametrize("unpack", [unpack_1x, unpack_1c, unpack_2a])
@given(mangled(st.binary(max_size=200).map(lambda data: packed(data * 3))), st.integers(0, 900))
def test_fuzz_nothing_is_written_outside_the_target(unpack, stream, room):
    around = np.full(room + 200, 0xA5, np.uint8)
    filled, _ = unpack(np.frombuffer(stream, np.uint8), around[100:-100])
    assert 0 <= filled <= room and {*around[:100], *around[100 + filled :]} == {0xA5}
