"""The bytes of a TTree: its baskets, which hold the values, and the object that lists them.

The layouts are those of TTree version 20, TBranch version 13, TBranchElement version 10 and TLeaf
version 2, with the settings that uproot gives a tree. The comments name the members as ROOT does.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daqmill.data.kernel import I64, U8
from daqmill.formats.root.branches import Branch, Element
from daqmill.formats.root.objects import ObjectWriter, string
from daqmill.formats.root.records import KEY_OFFSET_FIELD, Key, compress

# What the tree must know about a basket: its bytes in the file and before compression, and the
# largest value if its branch is a counter.
BASKET = np.dtype([("stored", "<i8"), ("plain", "<i8"), ("maximum", "<i8")])
# ROOT's letter for each type of number. Those of unsigned types are in lower case.
LETTERS = dict(zip(map(np.dtype, "?bBhHiIqQfd"), "OBbSsIiLlFD", strict=True))

# A basket's key ends with: version, fBufferSize, fNevBufSize, fNevBuf, fLast and a flag.
_BASKET_HEADER = struct.Struct(">HiiiiB")
_DEFAULT_BASKET_BYTES, _DEFAULT_OFFSETS = 32000, 1000  # ROOT's, for a program that adds entries
_REFERENCE_BASE = 2  # A reference to an object is its offset in the record, plus this.
_MUST_CLEANUP, _NO_BUFFER_MAP = 0x8, 0x400000  # the further bits of a tree, and of a branch
_HOLDS_OBJECT = 0x20000  # the bit kBranchAny, which a branch has if it is split into members
_SPLIT_LEVEL = 99  # This is ROOT's default, which gives every member a branch.
_IO_FEATURES = bytes.fromhex("40000007 0000 1aa12f10 00")  # a TIOFeatures with none switched on


def _basket(tree: str, branch: Branch, compression: str) -> tuple[bytes, Any, int]:
    """Return a basket's key, its compressed content, and the bytes of both before compression.

    The key has no offset yet; `placed` fills that in.
    """
    key, values = Key("TBasket", branch.name, tree), branch.values
    key_bytes = len(key) + _BASKET_HEADER.size
    offsets = 0 if branch.offsets is None else len(branch.offsets)
    content = np.empty(values.nbytes + (4 * (1 + offsets) if offsets else 0), np.uint8)
    content[: values.nbytes].view(values.dtype.newbyteorder(">"))[:] = values
    if branch.offsets is None:
        entries, entry_room = len(values), values.itemsize
    else:
        entries, entry_room = offsets - 1, offsets + 1
        table = content[values.nbytes :].view(">i4")
        table[0], table[1:] = offsets, key_bytes + values.itemsize * branch.offsets
    stored = compress(content.data, compression)
    last = key_bytes + values.nbytes
    header = _BASKET_HEADER.pack(3, _DEFAULT_BASKET_BYTES, entry_room, entries, last, 0)
    return key.pack(0, len(content), len(stored), header), stored, key_bytes + len(content)


def baskets_of(tree: str, branches: Sequence[Branch], compression: str) -> tuple[U8, NDArray[Any]]:
    """Return one basket of each branch, end to end, and a `BASKET` that describes each."""
    counters = {branch.counter for branch in branches}
    pieces, index = [], np.empty(len(branches), BASKET)
    for number, branch in enumerate(branches):
        key, stored, plain_bytes = _basket(tree, branch, compression)
        pieces += [np.frombuffer(key, np.uint8), np.frombuffer(stored, np.uint8)]
        counts = branch.name in counters or (branch.element and branch.element.item_class)
        maximum = branch.values.max(initial=0) if counts else 0
        index[number] = len(key) + len(stored), plain_bytes, maximum
    return np.concatenate(pieces), index


def placed(baskets: Any, sizes: I64, offset: int) -> list[Any]:
    """Return `baskets` in pieces, with each key stating where it is if the first is at `offset`."""
    view, pieces, start = memoryview(baskets), list[Any](), 0
    for size in sizes.tolist():
        record, own_offset = view[start : start + size], struct.pack(">q", offset + start)
        pieces += [record[: KEY_OFFSET_FIELD.start], own_offset, record[KEY_OFFSET_FIELD.stop :]]
        start += size
    return pieces


def string_object(name: str, text: str) -> tuple[Key, bytes]:
    """Return the key and the content of a TObjString."""
    out = ObjectWriter()
    with out.object(1):
        out.base()
        out.extend(string(text))
    return Key("TObjString", name, "Collectable string class"), bytes(out)


def tree_object(
    name: str, branches: Sequence[Branch], baskets: NDArray[Any], offsets: I64, entries: I64
) -> tuple[Key, bytes]:
    """Return the key and the content of a TTree. Each counter comes before what it counts.

    `baskets` and their `offsets` in the file have a row for each row group, and a column for each
    branch. `entries` has the first entry of each row group, and then the number of entries.
    """
    key = Key("TTree", name)
    out = ObjectWriter(len(key))  # References count from the start of the key.
    writer = _BranchWriter(out, branches, baskets, offsets, entries)
    with out.object(20):
        out.named(name, "", _MUST_CLEANUP)
        out.style("hhh", 602, 1, 1)
        out.style("hh", 0, 1001)
        out.style("hhf", 1, 1, 1)
        # fEntries, fTotBytes, fZipBytes, fSavedBytes, fFlushedBytes and fWeight
        out.pack("5qd", entries[-1], baskets["plain"].sum(), baskets["stored"].sum(), 0, 0, 1)
        # fTimerInterval, fScanField, fUpdate, fDefaultEntryOffsetLen and fNClusterRange
        out.pack("5i", 0, 25, 0, _DEFAULT_OFFSETS, 0)
        # fMaxEntries, fMaxEntryLoop, fMaxVirtualSize, fAutoSave, fAutoFlush and fEstimate
        out.pack("6q", 10**12, 10**12, 0, -300_000_000, -30_000_000, 10**6)
        out.extend(bytes(2) + _IO_FEATURES)  # fClusterRangeEnd and fClusterSize are empty.
        writer.write_all()
        # fAliases, fIndexValues, fIndex, fTreeIndex, fFriends, fUserInfo and fBranchRef are empty.
        out.extend(bytes(7 * 4))
    return key, bytes(out[len(key) :])


def _leaf_title(branch: Branch) -> str:
    return f"{branch.name}[{branch.counter}]" if branch.counter else branch.name


class _BranchWriter:
    """The writer of a tree's branches and leaves. It knows each branch by its place in the list."""

    def __init__(
        self,
        out: ObjectWriter,
        branches: Sequence[Branch],
        baskets: NDArray[Any],
        offsets: I64,
        entries: I64,
    ) -> None:
        self._out, self._branches, self._entries = out, branches, entries
        self._baskets, self._offsets = baskets.T, offsets.T
        self._places = {branch.name: place for place, branch in enumerate(branches)}
        self._counters = {branch.counter for branch in branches}
        self._leaves: dict[int, int] = {}  # the references to those that are written

    def write_all(self) -> None:
        """Write the tree's fBranches and fLeaves."""
        places = range(len(self._branches))
        members = {member for place in places for member in self._members(place)}
        with self._out.array(len(places) - len(members)):
            for place in sorted(set(places) - members):
                self._branch(place)
        with self._out.array(len(places)):
            for place in places:
                self._leaf(place)

    def _members(self, place: int) -> range:
        element = self._branches[place].element
        return range(place + 1, place + 1 + (element.members if element else 0))

    def _maximum(self, place: int) -> int:
        return int(self._baskets[place]["maximum"].max(initial=0))

    def _branch(self, place: int, vector: tuple[int, int] | None = None) -> None:
        """Write a pointer to a branch. `vector` has the place of its split vector, if it is a
        member of one, and the reference to it."""
        out, branch = self._out, self._branches[place]
        if not (element := branch.element):
            title = f"{_leaf_title(branch)}/{LETTERS[branch.values.dtype]}"
            with out.pointer("TBranch", 13), self._plain_branch(place, title):
                pass
            return
        reference = len(out) + _REFERENCE_BASE
        with out.pointer("TBranchElement", 10):
            with out.object(13), self._plain_branch(place, element.title, vector):
                for member in self._members(place):
                    self._branch(member, (place, reference) if element.item_class else None)
            for name in element.class_name, element.parent_class, element.item_class:
                out.extend(string(name))
            # fCheckSum, fClassVersion, fID, fType, fStreamerType and fMaximum
            numbers = element.checksum, element.version, element.place, element.role
            out.pack("Ih4i", *numbers, element.type_code, self._maximum(place))
            out.pack("2I", vector[1] if vector else 0, 0)  # fBranchCount and fBranchCount2

    @contextmanager
    def _plain_branch(
        self, place: int, title: str, vector: tuple[int, int] | None = None
    ) -> Iterator[None]:
        """Write the members of a TBranch, whose own branches the caller writes."""
        out, branch, entries = self._out, self._branches[place], self._entries
        baskets, members = self._baskets[place], len(self._members(place))
        out.named(branch.name, title, _NO_BUFFER_MAP | (_HOLDS_OBJECT if members else 0))
        out.style("hh", 0, 1001)
        # fCompress, fBasketSize, fEntryOffsetLen, fWriteBasket and fEntryNumber. Readers go by
        # each basket's own header, so fCompress can be 0.
        offsets_room = 0 if branch.offsets is None else _DEFAULT_OFFSETS
        out.pack("4iq", 0, _DEFAULT_BASKET_BYTES, offsets_room, len(baskets), entries[-1])
        out.extend(_IO_FEATURES)
        # fOffset, fMaxBaskets, fSplitLevel, fEntries, fFirstEntry, fTotBytes and fZipBytes
        sizes = baskets["plain"].sum(), baskets["stored"].sum()
        offset, split = branch.element.offset if branch.element else 0, _SPLIT_LEVEL * bool(members)
        out.pack("3i4q", offset, len(entries), split, entries[-1], 0, *sizes)
        with out.array(members):  # fBranches
            yield
        with out.array(1):  # fLeaves
            self._leaf(place, vector[0] if vector else self._places.get(branch.counter or ""))
        out.empty_array()  # fBaskets
        # fBasketBytes, fBasketEntry and fBasketSeek have a last item for the basket that is next.
        out.pack(f"B{len(entries)}i", 1, *baskets["stored"], 0)
        out.pack(f"B{len(entries)}q", 1, *entries)
        out.pack(f"B{len(entries)}q", 1, *self._offsets[place], 0)
        out.extend(string(""))  # fFileName

    def _leaf(self, place: int | None, counter: int | None = None) -> None:
        """Write a pointer to a branch's leaf. The first pointer to a leaf holds the leaf itself."""
        out = self._out
        if place is None or place in self._leaves:
            out.pack("I", 0 if place is None else self._leaves[place])
            return
        self._leaves[place], branch = len(out) + _REFERENCE_BASE, self._branches[place]
        dtype, element = branch.values.dtype, branch.element
        with out.pointer("TLeafElement" if element else f"TLeaf{LETTERS[dtype].upper()}", 1):
            with out.object(2):
                if element:
                    _describe_element_leaf(out, branch, element)
                else:
                    out.named(branch.name, _leaf_title(branch))
                    # fLen, fLenType, fOffset, fIsRange and fIsUnsigned
                    is_counter = branch.name in self._counters
                    out.pack("3i??", 1, dtype.itemsize, 0, is_counter, dtype.kind == "u")
                self._leaf(counter)  # fLeafCount
            if element:
                out.pack("2i", element.place, element.type_code)
            else:  # fMinimum and fMaximum
                out.extend(np.array([0, self._maximum(place)], dtype.newbyteorder(">")).tobytes())


def _describe_element_leaf(out: ObjectWriter, branch: Branch, element: Element) -> None:
    out.named(element.title if element.item_class else branch.name.partition("[")[0], element.title)
    dtype, is_number = branch.values.dtype, element.holds_numbers
    unsigned = is_number and dtype.kind == "u"
    out.pack("3i??", element.length, dtype.itemsize * is_number, 0, False, unsigned)
