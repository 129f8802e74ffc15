// The figures of the rates of events and of each source.

const SPANS = [["300", "last 5 min"], ["3600", "last hour"], ["", "whole run"]];
// The round distances between the ticks of a clock, in seconds.
const TICK_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];
// The label of a tick is this wide, and one that is turned on its side is this wide.
const TICK_PX = 72, LABEL_PX = 14;
// A letter of a source's name is at most about this wide. The names get up to this share of a plot.
const LETTER_PX = 7, NAMES_SHARE = 0.45;
const DAY_SECONDS = 86400;
// This many steps of time show the last five minutes second by second.
const RATE_STEPS = 360;
// More sources than there are colours for lines are drawn as the rows of a matrix.
const LINE_COLOURS = ["blue", "orange", "green", "purple", "faint", "ink"];
const CLOCK_LABELS = { taken: "time taken", keys: "time of the hits", read: "time read from the files" };

class RatesFigure extends Figure {
  constructor(board, of, title, unit, lines) {
    super(board, `rates of ${of}`, title, []);
    Object.assign(this, { of, unit, isMatrix: lines > LINE_COLOURS.length });
    if (this.isMatrix) this.margins.r += COLOUR_SCALE_PX;
    this.spanMenu = menu("The time that is shown", SPANS, this.span, (span) => this.change({ span, zoom: null }));
    this.tools.prepend(this.spanMenu);
    this.legend = element("p", { className: "legend" });
    this.below.append(this.legend);
  }

  get span() {
    return this.settings.span ?? (this.board.isOpen ? SPANS[0][0] : "");
  }

  // A range of time means nothing in another run.
  get zoom() {
    return this.settings.run === this.board.run ? this.settings.zoom : null;
  }

  change(settings) {
    super.change({ zoom: this.zoom, ...settings, run: this.board.run });
  }

  queries() {
    const most = RATE_STEPS * (this.settings.large ? 3 : 1), last = Number(this.span) || null;
    return { main: { kind: "rates", of: this.of, most, last, range: this.zoom?.[0] ?? null } };
  }

  note() {
    const { edges } = this.data, step = edges.length > 3 ? edges[2] - edges[1] : 1;
    return step > 1 ? `means over ${countText(step)} s` : "";
  }

  rate(name, step) {
    const { edges, counts } = this.data;
    return counts[name * (edges.length - 1) + step] / (edges[step + 1] - edges[step]) || 0;
  }

  // The Unix time of the second 0 of the data, or null if their times have no date.
  get origin() {
    return this.data.clock === "keys" ? this.data.origin : 0;
  }

  timeAxis() {
    const { begin, latest, clock } = this.data, { origin } = this;
    const shown = this.zoom?.[0] ?? [this.span ? Math.max(latest - Number(this.span), begin) : begin, latest];
    const range = shown[1] > shown[0] ? shown : [shown[0], shown[0] + 1];
    if (origin === null) return { label: `${CLOCK_LABELS[clock]} (s)`, range, exponentformat: "none" };
    const least = ((range[1] - range[0]) * TICK_PX) / this.size[0], start = new Date((origin + range[0]) * 1000);
    const step = TICK_SECONDS.find((each) => each >= least) ?? DAY_SECONDS * Math.ceil(least / DAY_SECONDS);
    const shift = origin - 60 * start.getTimezoneOffset(), tickvals = [];
    for (let at = Math.ceil((range[0] + shift) / step) * step - shift; at <= range[1]; at += step) tickvals.push(at);
    const day = (date) => date.toLocaleDateString("en-GB", { day: "numeric", month: "short" });
    const ticktext = tickvals.map((at) =>
      step < DAY_SECONDS ? clockText(origin + at).slice(0, step < 60 ? 8 : 5) : day(new Date((origin + at) * 1000)),
    );
    return { label: `${CLOCK_LABELS[clock]}, from ${day(start)} ${zonedText(start / 1000)}`, range, tickvals, ticktext };
  }

  // The newest rows are not counted yet. That time is grey, so that it is not taken for a silence.
  unwrittenShapes() {
    const { end, latest } = this.data;
    const label = { text: "not written yet", textangle: -90, font: { size: 11, color: cssColour("faint") } };
    const [low, high] = this.timeAxis().range, px = (this.size[0] * (Math.min(latest, high) - Math.max(end, low))) / (high - low);
    const grey = { fillcolor: cssColour("rule"), line: { width: 0 }, layer: "below", ...(px > LABEL_PX && { label }) };
    return latest > end ? [{ ...bandShape("x", [end, latest]), ...grey }] : [];
  }

  plot() {
    const { names, edges, end, begin } = this.data, { log } = this.settings;
    const namesPx = LETTER_PX * (highest(names.map(({ length }) => length)) + 2);
    if (this.isMatrix) this.margins.l = Math.round(Math.min(namesPx, NAMES_SHARE * this.canvas.clientWidth));
    const x = this.timeAxis();
    Object.assign(this.spanMenu, { value: this.span });
    this.wholeButton.hidden = !this.zoom;
    const shapes = this.unwrittenShapes();
    if (this.isMatrix) {
      const rows = Array.from({ length: names.length + 1 }, (_, row) => row - 0.5);
      const range = (this.zoom?.[1] ?? [rows[0], rows.at(-1)]).toReversed();
      const every = Math.ceil(((range[0] - range[1]) * 12) / this.size[1]);
      const tickvals = [...names.keys()].filter((row) => row % every === 0);
      const ticks = { tickvals, ticktext: tickvals.map((row) => plainLabel(names[row])), tickfont: { size: 11 } };
      setText(this.legend, `Colour: ${this.unit} a second. Blank: nothing came.`);
      const traces = [colourTrace(edges, rows, (step, row) => this.rate(row, step), log)];
      return { traces, x, y: { label: "", range, showgrid: false, ...ticks }, shapes };
    }
    const series = names.map((_, name) => Array.from(edges.slice(1), (_, step) => this.rate(name, step)));
    const colours = LINE_COLOURS.map(cssColour);
    const traces = series.map((rates, name) => stepTrace(edges, rates, log, colours[name]));
    // The first line is wider, so that it shows behind one that has the same values.
    traces[0].line.width = names.length > 1 ? 4 : 1.5;
    const keys = names.map((name, index) => element("span", { style: `color: ${colours[index]}` }, `— ${name}`));
    this.legend.replaceChildren(...keys);
    const inView = series.map((rates) => rates.filter((_, step) => edges[step + 1] > x.range[0] && edges[step] < x.range[1]));
    const y = countAxis(`${this.unit} a second`, inView, log);
    // A rate of zero must not hide in the axis.
    if (!log) y.range[0] = -0.02 * y.range[1];
    return { traces: end > begin ? traces : [], x, y, shapes };
  }

  readout(time, row) {
    const { names, edges } = this.data, step = edges.findLastIndex((edge) => edge <= time);
    if (step < 0 || step === edges.length - 1) return "";
    const ends = [edges[step], edges[step + 1]];
    const times = ends.map((at) => (this.origin === null ? `${valueText(at, 1e-3)} s` : clockText(this.origin + at)));
    const shown = [...names.keys()].filter((name) => !this.isMatrix || name === Math.round(row));
    return [times.join(" to "), ...shown.map((name) => `${names[name]}: ${countText(this.rate(name, step))} Hz`)].join("\n");
  }
}
