// The figures of a histogram with one axis, and of a band of a matrix that is projected onto one.

// A marked range is measured on its true bins, up to this many.
const MOST_MEASURED_BINS = 1 << 16;

class SpectrumFigure extends HistogramFigure {
  constructor(board, name, axes, title = name) {
    super(board, name, title, axes, [["mark", "mark a range"]]);
    this.peakText = element("output", { className: "peak" });
    this.overlayText = element("p", { className: "overlaid", hidden: true });
    const background = checkbox("subtract background", Boolean(this.settings.net), (net) => this.change({ net }));
    const gate = element("details", {}, element("summary", {}, "as a gate"), this.gate);
    const tools = element("div", { className: "tools" }, background, button("unmark", "", () => this.change({ mark: null })));
    this.marked = element("div", { hidden: true }, this.peakText, tools, gate);
    this.below.append(this.overlayText, this.marked);
  }

  query(wanted, exact) {
    return { kind: "histogram", name: this.name, axes: [wanted], exact };
  }

  // The axis of a picture along which its counts run.
  axisOf(picture) {
    return picture.axes[0];
  }

  // A line shows even a bin that is narrower than a pixel, so it gets several bins for each.
  queries() {
    const main = this.query(this.wanted(0, 4 * this.size[0]), false), { mark } = this.settings;
    return { main, overlay: main, ...(mark && { mark: this.query([mark, MOST_MEASURED_BINS], true) }) };
  }

  note() {
    return this.countsNote([this.axisOf(this.data)], "entries");
  }

  // The other run's counts, and the factor that makes them comparable in the range that is shown.
  get overlay() {
    const picture = this.board.overlaidRun && this.answers.overlay?.data;
    if (!picture) return null;
    const axis = this.axisOf(picture), width = (each) => binWidth(each) * each.merged;
    const areas = this.board.settings.unscaled ? 1 : sum(this.data.counts) / sum(picture.counts);
    const factor = ((areas > 0 && areas < Infinity ? areas : 1) * width(this.axisOf(this.data))) / width(axis);
    return { axis, counts: picture.counts, factor };
  }

  plot() {
    const { log, mark } = this.settings, axis = this.axisOf(this.data), { counts } = this.data, { overlay } = this;
    const fill = { fill: "tozeroy", fillcolor: cssColour("filled") }, series = [counts];
    const traces = [stepTrace(cellEdges(axis), counts, log, cssColour("blue"), fill)];
    if (overlay) {
      series.push(Array.from(overlay.counts, (count) => count * overlay.factor));
      // Where the bins are dense, the line becomes an area, through which this run must show.
      traces.push(stepTrace(cellEdges(overlay.axis), series[1], log, cssColour("orange"), { opacity: 0.55 }));
    }
    this.showBelow(overlay);
    const label = `counts per bin of ${SHORT_FORMAT.format(binWidth(axis) * axis.merged)}`;
    const y = countAxis(label, series, log), band = this.marking ?? mark;
    return { traces, x: this.axisLayout(0), y, shapes: band ? [bandShape("x", band)] : [] };
  }

  showBelow(overlay) {
    const { mark, net } = this.settings, measured = this.answers.mark, run = this.board.overlaidRun;
    const scale = overlay && overlay.factor !== 1 ? ` × ${SHORT_FORMAT.format(overlay.factor)}` : "";
    setText(this.overlayText, overlay ? `— run ${run}${scale}` : (run && this.answers.overlay?.failure) || "");
    this.marked.hidden = !mark;
    if (!mark) return;
    const current = measured?.data && measured.asked === JSON.stringify(this.queries().mark);
    setText(this.peakText, current ? peakText(this.axisOf(measured.data), measured.data.counts, net) : "…");
    this.showGate(gateToml(this.name, this.axes, "range", mark.map((end) => Number(edgeText(this.axes[0], end)))));
  }

  readout(x) {
    const axis = this.axisOf(this.data), cell = cellAt(axis, x), { overlay } = this;
    if (cell === null) return "";
    const lines = [cellText(axis, cell), `${countText(this.data.counts[cell])} counts`];
    const other = overlay && cellAt(overlay.axis, x);
    if (other !== null) lines.push(`run ${this.board.overlaidRun}: ${countText(overlay.counts[other])}`);
    return lines.join("\n");
  }

  dragged([from], [to], done) {
    if (this.tool !== "mark") return;
    const mark = wholeBins(this.axes[0], [from, to]);
    this.marking = done ? null : mark;
    if (done) this.change({ mark });
    else this.draw();
  }
}

class ProjectionFigure extends SpectrumFigure {
  // The band of the `matrix` figure is a range of the axis with the index `across`.
  constructor(matrix, across) {
    const along = 1 - across;
    super(matrix.board, matrix.name, [matrix.axes[along]], `${matrix.name} onto ${"xy"[along]}`);
    Object.assign(this, { matrix, across, along });
    this.tools.append(button("close", "Remove the band", () => matrix.change({ band: null })));
  }

  query(wanted, exact) {
    const band = [this.matrix.settings.band.range, 1];
    return { ...super.query(wanted, exact), axes: this.along ? [band, wanted] : [wanted, band] };
  }

  axisOf(picture) {
    return picture.axes[this.along];
  }

  note() {
    return `${cellText(this.data.axes[this.across], 0)}: ${super.note()}`;
  }
}
