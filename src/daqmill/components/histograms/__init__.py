"""Histograms: workers count each slice into bins, and the tap adds the counts up.

Counts travel and are stored as (bin, count) pairs, so their cost follows the number of entries and
not the number of bins. The name below is the one that the tap uses.
"""

from daqmill.components.histograms.sink import HistogramSink

__all__ = ["HistogramSink"]
