"""The bytes of a TTree: its baskets, which hold the values, and the object that lists them.

The layouts are those of TTree version 20, TBranch version 13 and TLeaf version 2, with the
settings that uproot gives a tree. The comments name the members as ROOT does.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daqmill.data.kernel import I64
from daqmill.formats.root.branches import Branch
from daqmill.formats.root.records import KEY_OFFSET_FIELD, Key, compress, string

# What the tree must know about a basket: its bytes in the file and before compression, and the
# largest value if its branch is a counter.
BASKET = np.dtype([("stored", "<i8"), ("plain", "<i8"), ("maximum", "<i8")])
# ROOT's letter for each type of number. Those of unsigned types are in lower case.
LETTERS = dict(zip(map(np.dtype, "?bBhHiIqQfd"), "OBbSsIiLlFD", strict=True))

# A basket's key ends with: version, fBufferSize, fNevBufSize, fNevBuf, fLast and a flag.
_BASKET_HEADER = struct.Struct(">HiiiiB")
_DEFAULT_BASKET_BYTES, _DEFAULT_OFFSETS = 32000, 1000  # ROOT's, for a program that adds entries
_IS_BYTE_COUNT, _NEW_CLASS = 0x40000000, 0xFFFFFFFF
_REFERENCE_BASE = 2  # A reference to an object is its offset in the record, plus this.
_ON_HEAP = 0x03000000  # the TObject bits kIsOnHeap and kNotDeleted
_MUST_CLEANUP, _NO_BUFFER_MAP = 0x8, 0x400000  # the further bits of a tree, and of a branch
_IO_FEATURES = bytes.fromhex("40000007 0000 1aa12f10 00")  # a TIOFeatures with none switched on


def basket(tree: str, branch: Branch, compression: str) -> tuple[bytes, Any, int]:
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


def placed(baskets: Any, sizes: I64, offset: int) -> list[Any]:
    """Return `baskets` in pieces, with each key stating where it is if the first is at `offset`."""
    view, pieces, start = memoryview(baskets), list[Any](), 0
    for size in sizes.tolist():
        record, own_offset = view[start : start + size], struct.pack(">q", offset + start)
        pieces += [record[: KEY_OFFSET_FIELD.start], own_offset, record[KEY_OFFSET_FIELD.stop :]]
        start += size
    return pieces


class _Objects(bytearray):
    """A record into which objects are written as ROOT streams them."""

    def pack(self, format: str, *values: Any) -> None:
        self.extend(struct.pack(f">{format}", *values))

    @contextmanager
    def _counted(self) -> Iterator[None]:
        start = len(self)
        self.pack("I", 0)
        yield
        struct.pack_into(">I", self, start, _IS_BYTE_COUNT | len(self) - start - 4)

    @contextmanager
    def object(self, version: int) -> Iterator[None]:
        with self._counted():
            self.pack("H", version)
            yield

    @contextmanager
    def pointer(self, class_name: str, version: int) -> Iterator[None]:
        with self._counted():
            self.pack(f"I{len(class_name) + 1}s", _NEW_CLASS, class_name.encode())
            with self.object(version):
                yield

    @contextmanager
    def array(self, size: int) -> Iterator[None]:
        """Write a TObjArray, whose items the caller writes."""
        with self.object(3):
            self.base()
            self.pack("Bii", 0, size, 0)  # no name, the size and fLowerBound
            yield

    def empty_array(self) -> None:
        with self.array(0):
            pass

    def base(self, bits: int = 0) -> None:
        """Write a TObject."""
        self.pack("HII", 1, 0, _ON_HEAP | bits)

    def named(self, name: str, title: str, bits: int = 0) -> None:
        """Write a TNamed."""
        with self.object(1):
            self.base(bits)
            self.extend(string(name) + string(title))

    def style(self, format: str, *values: float) -> None:
        """Write a TAttLine, TAttFill or TAttMarker."""
        with self.object(2):
            self.pack(format, *values)


def string_object(name: str, text: str) -> tuple[Key, bytes]:
    """Return the key and the content of a TObjString."""
    out = _Objects()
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
    out = _Objects(len(key))  # References count from the start of the key.
    counters, leaves = {branch.counter for branch in branches}, dict[str | None, int]()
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
        with out.array(len(branches)):
            for branch, own, own_offsets in zip(branches, baskets.T, offsets.T, strict=True):
                with _branch(out, branch, own, own_offsets, entries):
                    leaves[branch.name] = len(out) + _REFERENCE_BASE
                    maximum = int(own["maximum"].max(initial=0))
                    is_counter = branch.name in counters
                    _leaf(out, branch, leaves.get(branch.counter, 0), is_counter, maximum)
        with out.array(len(leaves)):
            out.pack(f"{len(leaves)}I", *leaves.values())
        # fAliases, fIndexValues, fIndex, fTreeIndex, fFriends, fUserInfo and fBranchRef are empty.
        out.extend(bytes(7 * 4))
    return key, bytes(out[len(key) :])


def _leaf_title(branch: Branch) -> str:
    return f"{branch.name}[{branch.counter}]" if branch.counter else branch.name


@contextmanager
def _branch(
    out: _Objects, branch: Branch, baskets: NDArray[Any], offsets: I64, entries: I64
) -> Iterator[None]:
    """Write a TBranch, whose one leaf the caller writes."""
    with out.pointer("TBranch", 13):
        title = f"{_leaf_title(branch)}/{LETTERS[branch.values.dtype]}"
        out.named(branch.name, title, _NO_BUFFER_MAP)
        out.style("hh", 0, 1001)
        # fCompress, fBasketSize, fEntryOffsetLen, fWriteBasket and fEntryNumber. Readers go by
        # each basket's own header, so fCompress can be 0.
        offsets_room = _DEFAULT_OFFSETS if branch.counter else 0
        out.pack("4iq", 0, _DEFAULT_BASKET_BYTES, offsets_room, len(baskets), entries[-1])
        out.extend(_IO_FEATURES)
        # fOffset, fMaxBaskets, fSplitLevel, fEntries, fFirstEntry, fTotBytes and fZipBytes
        sizes = baskets["plain"].sum(), baskets["stored"].sum()
        out.pack("3i4q", 0, len(entries), 0, entries[-1], 0, *sizes)
        out.empty_array()  # fBranches
        with out.array(1):  # fLeaves
            yield
        out.empty_array()  # fBaskets
        # fBasketBytes, fBasketEntry and fBasketSeek have a last item for the basket that is next.
        out.pack(f"B{len(entries)}i", 1, *baskets["stored"], 0)
        out.pack(f"B{len(entries)}q", 1, *entries)
        out.pack(f"B{len(entries)}q", 1, *offsets, 0)
        out.extend(string(""))  # fFileName


def _leaf(out: _Objects, branch: Branch, counter: int, is_counter: bool, maximum: int) -> None:
    """Write a TLeaf. `counter` is the reference to its counter's leaf, or 0."""
    dtype = branch.values.dtype
    with out.pointer(f"TLeaf{LETTERS[dtype].upper()}", 1):
        with out.object(2):
            out.named(branch.name, _leaf_title(branch))
            # fLen, fLenType, fOffset, fIsRange, fIsUnsigned and fLeafCount
            out.pack("3i??I", 1, dtype.itemsize, 0, is_counter, dtype.kind == "u", counter)
        out.extend(np.array([0, maximum], dtype.newbyteorder(">")).tobytes())  # fMinimum, fMaximum
