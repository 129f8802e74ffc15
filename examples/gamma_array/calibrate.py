"""Puts each crystal's gain into map.csv, from the 1332.5 keV line in the latest run."""

import csv
from pathlib import Path

import daqmill

table = Path(__file__).with_name("map.csv")
spectra = daqmill.open(table.with_name("out")).histograms
rows = list(csv.DictReader(table.read_text().splitlines()))
for row in rows:
    spectrum = spectra[f"raw_{row['crystal']}"]
    counts, heights = spectrum.values(), spectrum.axes[0].centers
    line = abs(heights - heights[counts >= 10].max()) < 12  # the highest peak
    row["gain"] = f"{1332.5 * counts[line].sum() / (counts @ (heights * line)):.6f}"
with table.open("w", newline="") as file:
    csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
