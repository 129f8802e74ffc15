// A figure is one plot with its caption and its tools.

// The margins are fixed, so a place on the screen can be turned into values. Colours need a scale.
const MARGINS_PX = { l: 56, r: 12, t: 8, b: 40 }, COLOUR_SCALE_PX = 40;
// A pointer that moves less than this between press and release has clicked.
const CLICK_PX = 5;
// A second click within this time makes a double click.
const DOUBLE_CLICK_MS = 300;
// A picture is renewed at least each second. One that has missed two renewals says that it is old.
const OLD_MS = 3500;
const HAS_MOUSE = matchMedia("(hover: hover)").matches;

// A subclass gives `queries()` by role, `plot()` for Plotly, `note()` and `readout(x, y)`.
class Figure {
  constructor(board, key, title, tools) {
    Object.assign(this, { board, settings: settingsOf(key), answers: {}, visible: false });
    this.margins = { ...MARGINS_PX };
    this.foldButton = button(title, "Fold or unfold", () => this.change({ folded: !this.settings.folded }));
    this.largeButton = button("", "", () => this.change({ large: !this.settings.large }));
    this.wholeButton = button("unzoom", "Show the whole range, as a double click does", () => this.unzoom());
    this.noteText = element("span", { className: "note" });
    this.oldText = element("strong", { className: "old", hidden: true });
    this.canvas = element("div", { className: "canvas" });
    this.tip = element("output", { className: "tip", hidden: true });
    this.below = element("div", { className: "below" });
    const choices = [["zoom", "zoom"], ["pan", "pan"], ...tools, ["read", "read only"]];
    this.tools = element(
      "div",
      { className: "tools" },
      menu("What dragging does", choices, this.tool, (tool) => this.change({ tool })),
      checkbox("log", Boolean(this.settings.log), (log) => this.change({ log })),
      this.wholeButton,
      this.largeButton,
    );
    this.foldButton.className = "fold";
    this.body = element("div", { className: "body" }, this.tools, this.canvas, this.tip, this.below);
    const caption = element("figcaption", {}, this.foldButton, this.noteText, this.oldText);
    this.element = element("figure", {}, caption, this.body);
    this.element.dataset.plot = title;
    this.watchPointer();
    this.watchScreen();
    this.arrange();
  }

  // On a touch screen a finger scrolls the page, until another tool is chosen.
  get tool() {
    return this.settings.tool ?? (HAS_MOUSE ? "zoom" : "read");
  }

  // A report draws also what is off the screen, since it may be printed.
  get isShown() {
    return (this.visible || !this.board.backend.refreshes) && !this.settings.folded;
  }

  get data() {
    return this.answers.main?.data;
  }

  // The width and height of the area within the axes.
  get size() {
    const { l, r, t, b } = this.margins;
    return [this.canvas.clientWidth - l - r, this.canvas.clientHeight - t - b].map((px) => Math.max(px, 1));
  }

  change(settings) {
    Object.assign(this.settings, settings);
    saveSettings();
    this.arrange();
    if ("large" in settings) this.element.scrollIntoView({ block: "nearest" });
    this.draw();
    this.board.refresh();
  }

  unzoom() {
    this.change({ zoom: null });
  }

  arrange() {
    const { folded, large, zoom } = this.settings;
    this.element.classList.toggle("large", Boolean(large && !folded));
    this.body.hidden = Boolean(folded);
    this.foldButton.ariaExpanded = String(!folded);
    this.largeButton.textContent = large ? "shrink" : "enlarge";
    this.wholeButton.hidden = !zoom;
    this.canvas.dataset.tool = this.tool;
    if (folded) this.noteText.hidden = this.oldText.hidden = true;
  }

  remove() {
    for (const observer of this.observers) observer.disconnect();
    window.Plotly?.purge(this.canvas);
    this.element.remove();
    this.visible = false;
  }

  // An answer without data says that those of `answers[role]` still hold.
  receive(role, query, answer) {
    const earlier = this.answers[role];
    const data = answer.failure ? null : (answer.data ?? earlier?.data), asked = JSON.stringify(query);
    this.isDue ||= data !== earlier?.data || asked !== earlier?.asked || answer.failure !== earlier?.failure;
    this.answers[role] = { ...answer, data, asked, madeAt: Date.now() - 1000 * (answer.age ?? 0) };
  }

  showAge() {
    const madeAt = this.answers.main?.madeAt;
    const old = this.board.backend.refreshes && this.isShown && Date.now() - madeAt > OLD_MS;
    setText(this.oldText, old ? `old picture, of ${zonedText(madeAt / 1000)}` : "");
    this.element.classList.toggle("outdated", old);
  }

  // Plotly would drop a zoom or a pan that is under way, so nothing is drawn during one.
  draw() {
    this.isDue = true;
    if (!this.isShown || !this.answers.main || (this.press && ["zoom", "pan"].includes(this.tool))) return;
    this.isDue = false;
    setText(this.noteText, this.answers.main.failure ?? this.note());
    this.canvas.classList.toggle("blank", !this.data);
    if (!this.data) return;
    const { traces, x, y, ...more } = this.plot();
    this.ranges = [x.range, y.range].map((range) => [...range]);
    const line = { gridcolor: cssColour("rule"), linecolor: cssColour("faint"), showline: true };
    const axis = ({ label, ...own }) => ({
      ...line,
      ...{ zeroline: false, ticks: "outside", ticklen: 3, tickcolor: line.linecolor, type: "linear" },
      title: { text: plainLabel(label), standoff: 4, font: { size: 12, color: cssColour("faint") } },
      ...own,
      range: [...own.range],
    });
    const layout = {
      ...{ width: this.canvas.clientWidth, height: this.canvas.clientHeight, hovermode: false },
      ...{ paper_bgcolor: "transparent", plot_bgcolor: "transparent", showlegend: false },
      margin: { ...this.margins, autoexpand: false },
      font: { family: "system-ui, sans-serif", size: 12, color: cssColour("ink") },
      dragmode: ["zoom", "pan"].includes(this.tool) && this.tool,
      xaxis: axis({ showgrid: false, ...x }),
      yaxis: axis(y),
      ...more,
    };
    const options = { displayModeBar: false, doubleClick: false, showTips: false, showAxisRangeEntryBoxes: false };
    const isNew = !this.canvas.layout;
    Plotly.react(this.canvas, traces, layout, { ...options, scrollZoom: Boolean(this.settings.large) });
    if (isNew) this.canvas.on("plotly_relayout", (changes) => this.relaidOut(changes));
    this.showTip();
  }

  relaidOut(changes) {
    if (!Object.keys(changes).some((key) => key.includes("axis.range"))) return;
    const { xaxis, yaxis } = this.canvas.layout;
    this.change({ zoom: [xaxis.range, yaxis.range].map((range) => [...range].sort((a, b) => a - b)) });
  }

  watchScreen() {
    const update = () => {
      this.draw();
      this.board.refresh();
    };
    const seen = new IntersectionObserver((entries) => {
      const wasShown = this.isShown;
      this.visible = entries.at(-1).isIntersecting;
      if (this.isShown && !wasShown) update();
    });
    const sized = new ResizeObserver(update);
    seen.observe(this.element);
    sized.observe(this.canvas);
    this.observers = [seen, sized];
  }

  // The values at a place on the screen, and whether that is within the axes.
  valuesAt({ clientX, clientY }) {
    const box = this.canvas.getBoundingClientRect(), [width, height] = this.size;
    const shares = [(clientX - box.left - this.margins.l) / width, 1 - (clientY - box.top - this.margins.t) / height];
    const values = this.ranges.map(([low, high], axis) => low + (high - low) * clamp(shares[axis], 0, 1));
    return { values, inside: shares.every((share) => share >= 0 && share <= 1) };
  }

  watchPointer() {
    const point = (event) => {
      this.pointer = event;
      this.showTip();
    };
    this.canvas.onpointermove = point;
    this.canvas.onpointerleave = (event) => event.pointerType === "mouse" && point(null);
    const press = (event) => {
      if (!this.ranges || event.button) return;
      point(event);
      // Plotly covers the page during a drag, so the rest of it is seen only from the window.
      const over = new AbortController(), options = { signal: over.signal, capture: true };
      const start = this.valuesAt(event);
      const moved = (to) => Math.hypot(to.clientX - event.clientX, to.clientY - event.clientY) >= CLICK_PX;
      const drag = (to, done) => start.inside && this.dragged(start.values, this.valuesAt(to).values, done);
      const release = (to) => {
        over.abort();
        this.press = null;
        if (to.type === "pointercancel") return;
        if (moved(to)) drag(to, true);
        else if (start.inside) this.clicked(start.values, event);
      };
      this.press = event;
      addEventListener("pointermove", (to) => moved(to) && drag(to, false), options);
      for (const name of ["pointerup", "pointercancel"]) addEventListener(name, release, options);
    };
    this.canvas.addEventListener("pointerdown", press, { capture: true });
  }

  // This is called with the values at both ends of a drag, while it goes on and when it is `done`.
  dragged() {}

  clicked(_, event) {
    if (event.pointerType !== "mouse") return;
    const isSecond = Boolean(this.clickTimer);
    clearTimeout(this.clickTimer);
    this.clickTimer = null;
    if (isSecond) return this.unzoom();
    this.clickTimer = setTimeout(() => {
      this.clickTimer = null;
      if (!this.settings.large && !this.press) this.change({ large: true });
    }, DOUBLE_CLICK_MS);
  }

  showTip() {
    const at = this.pointer && this.data && this.ranges && this.valuesAt(this.pointer);
    setText(this.tip, (at?.inside && this.readout(...at.values)) || "");
    if (this.tip.hidden) return;
    const box = this.body.getBoundingClientRect(), { offsetWidth, offsetHeight } = this.tip;
    const left = clamp(this.pointer.clientX - box.left - offsetWidth / 2, 0, box.width - offsetWidth);
    Object.assign(this.tip.style, { left: `${left}px`, top: `${this.pointer.clientY - box.top - offsetHeight - 14}px` });
  }
}

// An axis of counts that holds all `series`. A logarithmic one reaches just below the least of them.
function countAxis(label, series, log) {
  const values = series.flatMap((each) => Array.from(each)), top = highest(values);
  const axis = { label, fixedrange: true, exponentformat: "SI", minexponent: 2 };
  const lowest = (some, limit) => some.reduce((low, value) => Math.min(low, value), limit);
  if (!log) return { ...axis, range: [1.08 * lowest(values, 0), 1.08 * top || 1] };
  const least = lowest(values.filter((value) => value > 0), 1);
  const range = [least / 2, Math.max(2 * top, 10)].map(Math.log10);
  return { ...axis, type: "log", range, dtick: Math.ceil((range[1] - range[0]) / 7) };
}

function stepTrace(edges, values, log, colour, more = {}) {
  // Zero has no logarithm, so it is drawn far below the axis.
  const y = [...values, values.at(-1)].map((value) => (log && value <= 0 ? 1e-30 : value));
  const line = { shape: "hv", color: colour, width: 1.5, simplify: false };
  return { type: "scatter", mode: "lines", x: Array.from(edges), y, line, ...more };
}

// These are the colours of Viridis without its darkest, which a dark page would show as empty.
const COLOURS = ["#46539b", "#2c728e", "#21918c", "#28ae80", "#5ec962", "#addc30", "#fde725"];

// `valueAt` takes the numbers of a cell on x and y. An empty cell is left blank.
function colourTrace(xEdges, yEdges, valueAt, log) {
  const scaled = (value) => (log ? (value > 0 ? Math.log10(value) : null) : value || null);
  const z = Array.from({ length: yEdges.length - 1 }, (_, j) =>
    Array.from({ length: xEdges.length - 1 }, (_, i) => scaled(valueAt(i, j))),
  );
  let zmin = 0, zmax = 1;
  for (const row of z) for (const value of row) [zmin, zmax] = [Math.min(zmin, value), Math.max(zmax, value)];
  const colorbar = { thickness: 9, outlinewidth: 0, x: 1, xpad: 5, ypad: 0, exponentformat: "SI", minexponent: 2 };
  if (log) {
    const powers = Array.from({ length: Math.floor(zmax) - Math.ceil(zmin) + 1 }, (_, i) => Math.ceil(zmin) + i);
    const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 1 });
    Object.assign(colorbar, { tickvals: powers, ticktext: powers.map((n) => short.format(10 ** n).replace("K", "k")) });
  }
  const colorscale = COLOURS.map((colour, i) => [i / (COLOURS.length - 1), colour]);
  return { type: "heatmap", x: Array.from(xEdges), y: yEdges, z, zmin, zmax, colorscale, colorbar };
}
