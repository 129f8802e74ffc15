"""Functions that build HTML and SVG, and escape every plain string in them."""

from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files


class Html(str):
    """A string that is markup already, and so is not escaped again."""


def join(parts: Iterable[object]) -> Html:
    return Html("".join(p if isinstance(p, Html) else escape(str(p)) for p in parts))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """An attribute `text_anchor` is written `text-anchor`, and `class_` is written `class`."""
    pairs = (
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
    )
    return Html(f"<{name}{''.join(pairs)}>{join(children)}</{name}>")


def badge(text: str, tone: str) -> Html:
    return tag("span", text, class_=f"badge {tone}")


def table(head: Sequence[str], rows: Iterable[Sequence[object]], kind: str = "") -> Html:
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("tr", *(tag("th", title) for title in head)), *body, class_=kind)


def static(name: str) -> Html:
    """The text of a file in the directory `static`."""
    return Html((files("daqmill.monitor") / "static" / name).read_text(encoding="utf-8"))
