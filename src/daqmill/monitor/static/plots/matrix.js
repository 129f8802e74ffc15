// The figure of a histogram with two axes.

// More cells on an axis would make each update large.
const MOST_MATRIX_CELLS = 512;
// The labels of its y axis are written in full, such as 16,000, and need this much room.
const MATRIX_LABELS_PX = 66;

class MatrixFigure extends HistogramFigure {
  constructor(board, name, axes) {
    const tools = [["band0", "project an x band"], ["band1", "project a y band"], ["polygon", "draw a polygon"]];
    super(board, name, name, axes, tools);
    Object.assign(this.margins, { l: MATRIX_LABELS_PX, r: this.margins.r + COLOUR_SCALE_PX });
    this.hint = element("p", { className: "note", hidden: true });
    this.polygonTools = element(
      "div",
      { className: "tools", hidden: true },
      button("undo", "Remove the last corner", () => this.change({ polygon: this.polygon.slice(0, -1) })),
      button("clear", "Remove the polygon", () => this.change({ polygon: [] })),
    );
    this.below.append(this.hint, this.gate, this.polygonTools);
  }

  get polygon() {
    return this.settings.polygon ?? [];
  }

  change(settings) {
    super.change(settings);
    if ("band" in settings) this.board.arrange();
  }

  // The figure of its band, which follows it on the page.
  get projection() {
    const across = this.settings.band?.across;
    if (across !== this.projected?.across) {
      this.projected?.remove();
      this.projected = across === undefined ? null : new ProjectionFigure(this, across);
    }
    return this.projected;
  }

  remove() {
    this.projected?.remove();
    super.remove();
  }

  // Each cell gets a whole pixel at least, so that no dead strip can fall between two.
  queries() {
    const axes = this.size.map((px, index) => this.wanted(index, Math.min(px, MOST_MATRIX_CELLS)));
    return { main: { kind: "histogram", name: this.name, axes } };
  }

  note() {
    return this.countsNote(this.data.axes, "entries");
  }

  plot() {
    const { axes: [x, y], counts } = this.data, height = cellCount(y), { polygon } = this;
    const traces = [colourTrace(cellEdges(x), cellEdges(y), (i, j) => counts[i * height + j], this.settings.log)];
    if (polygon.length) {
      const corners = [...polygon, polygon[0]], [xs, ys] = [0, 1].map((axis) => corners.map((at) => at[axis]));
      traces.push({ type: "scatter", mode: "lines+markers", x: xs, y: ys, line: { color: cssColour("mark") } });
    }
    this.showGate(polygon.length > 2 ? gateToml(this.name, this.axes, "polygon", polygon) : "");
    this.polygonTools.hidden = !polygon.length;
    setText(this.hint, this.tool === "polygon" && polygon.length < 3 ? "Click on each corner of the polygon." : "");
    const band = this.marking ?? this.settings.band, shapes = band ? [bandShape("xy"[band.across], band.range)] : [];
    return { traces, x: this.axisLayout(0), y: { ...this.axisLayout(1), showgrid: false }, shapes };
  }

  readout(...values) {
    const { axes, counts } = this.data, cells = axes.map((axis, index) => cellAt(axis, values[index]));
    if (cells.includes(null)) return "";
    const count = counts[cells[0] * cellCount(axes[1]) + cells[1]];
    return [...axes.map((axis, index) => cellText(axis, cells[index])), `${countText(count)} counts`].join("\n");
  }

  dragged(from, to, done) {
    const across = ["band0", "band1"].indexOf(this.tool);
    if (across < 0) return;
    const band = { across, range: wholeBins(this.axes[across], [from[across], to[across]]) };
    this.marking = done ? null : band;
    if (done) this.change({ band });
    else this.draw();
  }

  clicked(values, event) {
    if (this.tool.startsWith("band")) return this.dragged(values, values, true);
    if (this.tool !== "polygon") return super.clicked(values, event);
    const pixels = this.ranges.map(([low, high], axis) => (high - low) / this.size[axis]);
    const corner = values.map((value, axis) => Number(valueText(value, pixels[axis])));
    if (String(corner) !== String(this.polygon.at(-1))) this.change({ polygon: [...this.polygon, corner] });
  }
}
