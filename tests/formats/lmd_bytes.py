"""Writes MBS events, buffers and files in plain Python. Everything is a list of words."""

import struct

from hypothesis import strategies as st

TYPE = 0x0001000A


def packed(words, order="<"):
    return struct.pack(f"{order}{len(words)}I", *words)


def subevent(id, payload, kind=TYPE):
    return [2 * len(payload) + 2, kind, id, *payload]


def event(number, subevents, trigger=1):
    body = [word for words in subevents for word in words]
    return [2 * len(body) + 4, TYPE, trigger << 16, number, *body]


def simple(count, words=5):
    return [event(n, [subevent(1, [n] * words)]) for n in range(count)]


def plain(events, index=False):
    words = [0x7FFFFFF4, 0x00010065, 0, 0, 0xFFFFFFFF, 8, 0, 0, 1, 0, 0, 0]
    places = []
    for one in events:
        places.append(len(words))
        words += one
    if index:
        words[2], words[4], words[5] = len(words), len(events), 4
        words += [2 * (len(events) + 1) + 4, 0x00020065, 0, 0, *places, len(words)]
    return words


def variable_buffer(events):
    body = [word for one in events for word in one]
    return [2**19, 0x00010064, 0, 0, 0, 0, 0, 0, 1, 0, 2 * len(body), 0, *body]


def buffers(events, size=512):
    """Classic buffers, each as full as spanning can make it."""
    room, made, body, continues = size // 4 - 12, [], [], 0

    def close(unfinished):
        nonlocal body, continues
        large = 2 * room > 16360
        word = (0 if large else 2 * len(body)) | continues << 16 | unfinished << 24
        header = [2 * room, TYPE, word, len(made) + 7, 1, 0, 0, 0, 1, 0, 2 * len(body) * large, 0]
        made.append(header + body + [0xDEAD] * (room - len(body)))
        body, continues = [], unfinished

    for one in events:
        if room - len(body) < 4:
            close(0)
        rest = one[2:]
        while rest:
            piece, rest = rest[: room - len(body) - 2], rest[room - len(body) - 2 :]
            body += [2 * len(piece), one[1], *piece]
            if rest:
                close(1)
    close(0)
    return made


def classic(events, size=512, header=True):
    first = [(size - 48) // 2, 0x000107D0, 200, 0, 0, 0, 0, 0, 1] + [0] * (size // 4 - 9)
    first = first[:112] if size > 32768 else first
    return first * header + [word for buffer in buffers(events, size) for word in buffer]


_WORDS = st.integers(0, 2**32 - 1) | st.sampled_from([0, 1, 4, TYPE])
_PAYLOADS = st.lists(_WORDS, max_size=6) | st.integers(0, 300).map(lambda n: list(range(n)))
_SUBEVENTS = st.builds(subevent, _WORDS, _PAYLOADS, st.sampled_from([TYPE, 0x24B8005E]))
EVENTS = st.lists(
    st.builds(event, _WORDS, st.lists(_SUBEVENTS, max_size=3), st.integers(1, 15)), max_size=12
)
LAYOUTS = st.sampled_from(
    [
        plain,
        lambda events: plain(events, index=True),
        lambda events: plain(events[:2]) + plain(events[2:]),
        lambda events: variable_buffer(events[:2]) + variable_buffer(events[2:]),
        classic,
        lambda events: classic(events, header=False),
        lambda events: classic(events[:2]) + classic(events[2:], 1024),
    ]
)


def events_of(rows):
    """Events again, from listed rows."""
    found = []
    for row in rows:
        if not row["mark"] & 1:
            found.append((row["key"], [], row["tag"]))
        found[-1][1].append(row["words"])
    return [event(*one) for one in found]
