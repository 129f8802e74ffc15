"""The bar chart of daqmill's rates over those of DABC and JANA2."""

import matplotlib.pyplot as plt
import numpy as np

COLOURS = {"one process": "#1f5fa8", "services": "#e08a1e"}


def draw(ratios, path):
    """Draw `ratios`, which has for each workload one ratio for each of COLOURS."""
    figure, axes = plt.subplots(figsize=(8, 1 + 0.45 * len(ratios)), layout="constrained")
    rows, values = np.arange(len(ratios)), np.array(list(ratios.values()))
    for place, (label, colour) in enumerate(COLOURS.items()):
        ends = values[:, place]
        bars = axes.barh(rows + 0.4 * place - 0.2, ends - 1, 0.38, 1, color=colour, label=label)
        axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ends], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks([0.25, 0.5, 1, 2, 4, 8], ["0.25", "0.5", "1", "2", "4", "8"])
    axes.set_xlim(values.min() / 1.5, values.max() * 1.5)
    axes.set_xlabel("daqmill's rate over the peer's; left of 1, the peer wins")
    axes.set_yticks(rows, ratios)
    axes.invert_yaxis()
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
