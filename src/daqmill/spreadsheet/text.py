"""The text of a file, in any encoding that Windows or Unix programs save tables in."""

import re
from codecs import getincrementaldecoder
from contextlib import suppress
from pathlib import Path

# Only these are tried, because the few bytes of "°C" in a short file would also pass for Korean or
# Thai.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
# Binary files and UTF-16 have these bytes, which UTF-8 allows but no table in it has.
_CONTROL_BYTES = bytes(set(range(32)) - set(b"\t\n\r"))
# DOS programs end a file with Ctrl-Z. A logger that reserves room, or loses power, leaves NULs.
_PADDING = "\x1a\0"
# Only UTF-16 has a zero byte in the first line, where each separator or Latin letter has one.
_START_OF_UTF16 = re.compile(rb"[^\r\n]*\0|.{,3}\0", re.DOTALL)
_PLAIN_CHARACTERS = {
    "\r\n": "\n",
    "\r": "\n",
    "\N{MINUS SIGN}": "-",
    "\N{NO-BREAK SPACE}": " ",
    "\N{NARROW NO-BREAK SPACE}": " ",
}


def read_text(path: Path, limit_mib: int) -> str:
    """The file's text, with plain line ends, minus signs and spaces.

    A last character that is cut off is left out, and so is padding at the end. Raises ValueError.
    """
    if path.stat().st_size > limit_mib << 20:
        raise ValueError(f"is over the limit of {limit_mib} MiB; keep only the rows that you need")
    data = path.read_bytes()
    text = getincrementaldecoder(encoding_of(data))().decode(data)
    return without_padding(with_plain_characters(text))


def encoding_of(data: bytes) -> str:
    """The encoding of some text, which may have padding. Raises ValueError."""
    nul = b"\0\0" if _START_OF_UTF16.match(data) else b"\0"
    data = data.replace(nul, b"").replace(b"\x1a", b" ")
    if len(data.translate(None, _CONTROL_BYTES)) == len(data):
        with suppress(UnicodeDecodeError):
            data.decode("utf-8")
            return "utf-8-sig"  # It reads UTF-8 with and without a mark.
    import chardet  # Its first use takes longer than all else in reading a small table.

    encoding = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, no_match_encoding=None
    )["encoding"]
    if not encoding:
        raise ValueError("is not plain text in UTF-8, UTF-16 or Windows-1252; save it as CSV")
    return encoding


def split_padding(text: str) -> tuple[str, str]:
    """The text, and apart from it the padding at its end. It must have plain line ends."""
    end = len(text.rstrip(f"{_PADDING}\n"))
    padding = text[end:].lstrip("\n")
    return text.removesuffix(padding), padding


def without_padding(text: str) -> str:
    """The text without the padding at its end. Raises ValueError if it has any elsewhere."""
    text, _ = split_padding(text)
    if found := re.search(f"[{_PADDING}]", text):
        line = text.count("\n", 0, found.start()) + 1
        raise ValueError(f"line {line} has NUL or Ctrl-Z characters; correct or delete it")
    return text


def with_plain_characters(text: str) -> str:
    """The text with plain line ends, minus signs and spaces."""
    for character, plain in _PLAIN_CHARACTERS.items():
        text = text.replace(character, plain)
    return text
