// What the figures of spectra and matrices have in common.

class HistogramFigure extends Figure {
  // `axes` are those that it draws. Its settings hold only for a histogram with the same ones.
  constructor(board, name, title, axes, tools) {
    super(board, JSON.stringify([title, axes]), title, tools);
    Object.assign(this, { name, axes });
    this.gateText = element("pre");
    const copy = button("copy", "Copy the gate", () => {
      getSelection().selectAllChildren(this.gateText);
      document.execCommand("copy"); // The newer clipboard API is there only over HTTPS.
    });
    this.gate = element("div", { className: "gate", hidden: true }, this.gateText, copy);
  }

  range(index) {
    const { low, high } = this.axes[index], zoom = this.settings.zoom?.[index];
    return zoom ? zoom.map((end) => clamp(end, low, high)) : [low, high];
  }

  // The number of bins is a power of two, so that viewers with similar screens share a picture.
  wanted(index, mostBins) {
    const most = Math.min(2 ** Math.floor(Math.log2(mostBins)), this.axes[index].bins);
    return [this.settings.zoom ? this.range(index) : null, most];
  }

  axisLayout(index) {
    const { label, low, high } = this.axes[index];
    return { label, range: this.range(index), minallowed: low, maxallowed: high, exponentformat: "SI", minexponent: 5 };
  }

  // `axes` are those of the picture that are drawn.
  countsNote(axes, unit) {
    const { counts, outside } = this.data, merged = axes.map((axis) => axis.merged);
    const whole = this.data.axes.every((axis) => axis.first === 0 && axis.stop === axis.bins);
    const parts = [whole ? `${countText(sum(counts) + outside)} ${unit}` : `${countText(sum(counts))} in this range`];
    if (whole && outside) parts.push(`${countText(outside)} out of range`);
    if (highest(merged) > 1) parts.push(`${merged.join(" × ")} bins merged`);
    return parts.join(", ");
  }

  showGate(toml) {
    setText(this.gateText, toml);
    this.gate.hidden = !toml;
  }
}

// A band across the plot, for a range of the axis "x" or "y".
function bandShape(axis, [low, high]) {
  const other = axis === "x" ? "y" : "x";
  return {
    ...{ type: "rect", fillcolor: cssColour("marked"), line: { color: cssColour("mark"), width: 1 } },
    ...{ [`${axis}0`]: low, [`${axis}1`]: high, [`${other}0`]: 0, [`${other}1`]: 1, [`${other}ref`]: "paper" },
  };
}
