"""The links from clusters to their hits, which the factories of clusters share."""

from typing import Annotated, Any

import numpy as np

from daqmill.data import arrays
from daqmill.data.arrays import Layout
from daqmill.data.fragments import offsets_of
from daqmill.data.kernel import I64

WithLinks = Annotated[bool, "Whether each cluster gets the field `hits`, with links to its hits."]


def declared_links(*, links: bool, **_: Any) -> dict[str, str]:
    return {"hits": "hits"} if links else {}


def members(offsets: I64, order: I64, sizes: Any) -> Layout:
    """Return the indices of each cluster's hits within their event.

    `order` lists all hits, those of one cluster after those of another.
    """
    return arrays.listed(offsets_of(sizes), order - np.repeat(offsets[:-1], np.diff(offsets)))
