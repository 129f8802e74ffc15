import struct

import numpy as np
import pytest

from daqmill.config.schema import MAX_SOURCES
from daqmill.errors import ConfigError
from tests.sources.reading import decode_all, source, sources

SIZE = 65 << 20
HEADERS = {
    "lmd": struct.pack("<4I", SIZE // 2, 0x1000A, 1 << 16, 1),
    "hld": struct.pack(">8I", SIZE, 0x30001, 0, 0, 0, 0, 0, 0),
    "midas": struct.pack("<HH5I", 1, 1, 0, 99, SIZE + 8, SIZE, 17),
    "wavedump": struct.pack("<6I", SIZE, 0, 0, 0, 1, 1),
}


@pytest.mark.parametrize("format", HEADERS)
def test_an_event_over_the_limit_is_set_aside_with_that_limit(format):
    data = HEADERS[format] + b"\xee" * 100
    rows, (flaw,) = decode_all(source("number", format=format, url="a"), data, 1000)
    assert not rows and "limit of 64 MiB" in flaw.reason


def test_a_prdf_event_states_its_size_only_if_its_buffer_has_that_much():
    prdf, event = source("number", format="prdf", url="a"), np.zeros(SIZE // 4, "<u4")
    event[:2] = len(event), 1
    assert (prdf.stated_bytes(event.view("u1")), prdf.stated_bytes(event[:99].view("u1"))) == (
        SIZE,
        0,
    )


def test_a_configuration_over_a_limit_is_refused_with_that_limit():
    with pytest.raises(ConfigError, match="limit of 64 MiB"):
        source("number", format="simulator", size="65 MiB")
    with pytest.raises(
        ConfigError, match=r"^sources: there are 1,025 sources, and the limit is 1,024"
    ):
        sources("number", **{f"s{n}": {"format": "simulator"} for n in range(MAX_SOURCES + 1)})
