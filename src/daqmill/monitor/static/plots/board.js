// The board holds the figures that are chosen, and asks only for those that are on the screen.

// The server says how long to wait before the next request. This is the wait if it does not answer.
const RETRY_MS = 1000;
// The ages of the pictures are looked at this often, also while a request hangs.
const AGE_CHECK_MS = 1000;
// A run that is laid over another has nearly always ended, so it is asked for again only this often.
const OVERLAY_MS = 10_000;
// So many histograms are shown until the viewer chooses.
const FIRST_HISTOGRAMS = 10;
// A run that has data is committed several times a second, so a gap of this length is worth a note.
const UNWRITTEN_SECONDS = 5;

class Board {
  // It shows the run `fixedRun`, or else follows the latest one.
  constructor(section, backend, fixedRun) {
    Object.assign(this, { backend, fixedRun, settings: settingsOf("board"), figures: new Map(), makers: [] });
    this.heading = element("h2", {}, "Plots");
    this.message = element("p", { className: "note", role: "status", hidden: true });
    this.refusal = element("span", { className: "old", hidden: true });
    this.resetText = element("strong", { className: "since", hidden: true });
    this.choices = element("div", { className: "choices" });
    const chooser = this.chooser();
    this.chooseButton = button("", "Choose the plots that are shown", () => {
      chooser.hidden = !chooser.hidden;
      this.chooseButton.ariaExpanded = String(!chooser.hidden);
    });
    this.overlays = element("span", { className: "tools", hidden: true });
    this.restoreButton = button("Show whole run", "", () => this.command("restore"));
    this.restoreButton.hidden = true;
    const reset = button("Reset display", "Start the histograms from zero, for all viewers", () => this.command("reset"));
    reset.hidden = !backend.refreshes || Boolean(fixedRun);
    const more = [this.overlays, reset, this.restoreButton, this.resetText, this.refusal];
    this.tools = element("div", { className: "tools", hidden: true }, this.chooseButton, ...more);
    this.grid = element("div", { className: "figures" });
    section.replaceChildren(element("div", { className: "bar" }, this.heading, this.tools), chooser, this.message, this.grid);
    this.darkScheme = matchMedia("(prefers-color-scheme: dark)");
    this.darkScheme.onchange = () => this.allFigures.forEach((figure) => figure.draw());
    if (backend.refreshes) {
      document.addEventListener("visibilitychange", () => this.refresh());
      setInterval(() => this.allFigures.forEach((figure) => figure.showAge()), AGE_CHECK_MS);
    }
    this.refresh();
  }

  chooser() {
    const filter = element("input", { type: "search", placeholder: "filter by name", ariaLabel: "filter by name" });
    filter.oninput = () => {
      for (const label of this.choices.children) label.hidden = !label.textContent.includes(filter.value);
    };
    const all = (shown) => () => {
      const listed = this.makers.filter((_, index) => !this.choices.children[index].hidden);
      for (const box of this.choices.querySelectorAll("label:not([hidden]) input")) box.checked = shown;
      this.choose(listed.map(({ title }) => title), shown);
    };
    const tools = element("div", { className: "tools" }, filter, button("all", "", all(true)), button("none", "", all(false)));
    return element("div", { className: "chooser", hidden: true }, tools, this.choices);
  }

  get allFigures() {
    return [...this.figures.values()].flatMap((figure) => (figure.projection ? [figure, figure.projection] : [figure]));
  }

  get overlaidRun() {
    const { overlay } = this.settings;
    return overlay !== this.run && this.runs?.includes(overlay) ? overlay : null;
  }

  isChosen({ title, byDefault }) {
    return this.settings.chosen?.[`plot ${title}`] ?? byDefault;
  }

  choose(titles, shown) {
    for (const title of titles) (this.settings.chosen ??= {})[`plot ${title}`] = shown;
    saveSettings();
    this.arrange();
  }

  takeContents({ level, sources, rates, histograms }) {
    // Timeslices come at a fixed rate, which says little, so that plot is left out at first.
    const ofRates = (of, title, unit, lines) => ({
      ...{ title, key: `${title} ${lines}`, byDefault: unit !== "timeslices" },
      make: () => new RatesFigure(this, of, title, unit, lines),
    });
    this.makers = [
      ...(rates ? [ofRates("events", `${level} rate`, `${level}s`, 2), ofRates("sources", "source rates", "rows", sources)] : []),
      ...histograms.map(([name, axes], index) => ({
        ...{ title: name, key: JSON.stringify([name, axes]), byDefault: index < FIRST_HISTOGRAMS },
        make: () => new (axes.length === 1 ? SpectrumFigure : MatrixFigure)(this, name, axes),
      })),
    ];
    const box = (maker) => checkbox(maker.title, this.isChosen(maker), (shown) => this.choose([maker.title], shown));
    this.choices.replaceChildren(...this.makers.map(box));
    this.arrange();
  }

  arrange() {
    const chosen = this.makers.filter((maker) => this.isChosen(maker)), earlier = this.figures;
    this.figures = new Map(chosen.map(({ key, make }) => [key, earlier.get(key) ?? make()]));
    for (const [key, figure] of earlier) if (!this.figures.has(key)) figure.remove();
    this.allFigures.forEach(({ element }, index) => {
      if (this.grid.children[index] !== element) this.grid.insertBefore(element, this.grid.children[index] ?? null);
    });
    this.chooseButton.textContent = `choose (${chosen.length} of ${this.makers.length})`;
    this.tools.hidden = !this.makers.length;
  }

  takeRuns(runs) {
    this.runs = runs;
    const others = runs.filter((run) => run !== this.run).map((run) => [run, `overlay run ${run}`]);
    const change = (settings) => {
      Object.assign(this.settings, settings);
      saveSettings();
      scaled.hidden = !this.overlaidRun;
      for (const figure of this.allFigures) {
        if ("overlay" in settings) delete figure.answers.overlay;
        figure.draw();
      }
      this.refresh();
    };
    const scaled = checkbox("same area", !this.settings.unscaled, (same) => change({ unscaled: !same }));
    const choose = (run) => change({ overlay: Number(run) });
    this.overlays.replaceChildren(menu("Overlay", [["", "no overlay"], ...others], this.overlaidRun ?? "", choose), scaled);
    scaled.hidden = !this.overlaidRun;
    this.overlays.hidden = !others.length;
  }

  async command(name) {
    const refusal = await this.backend.command(name).then(() => "", (error) => `Not done: ${error.message}`);
    setText(this.refusal, refusal);
    this.refresh();
  }

  // One request is under way at a time. A wish for another is kept until that has ended.
  async refresh() {
    this.wanted = true;
    if (this.asking || document.hidden) return;
    this.asking = true;
    clearTimeout(this.timer);
    while (this.wanted) {
      await new Promise((resolve) => setTimeout(resolve)); // Figures that change together ask together.
      this.wanted = false;
      this.dueAt = performance.now() + RETRY_MS;
      await this.update().catch((error) => setText(this.message, `The plots cannot be renewed: ${error.message}.`));
    }
    this.asking = false;
    if (this.backend.refreshes) this.timer = setTimeout(() => this.refresh(), this.dueAt - performance.now());
  }

  async update() {
    const wishes = this.allFigures
      .filter((figure) => figure.isShown)
      .flatMap((figure) => Object.entries(figure.queries()).map(([role, query]) => ({ figure, role, query })));
    const ask = (run, some, ...first) => {
      const queries = some.map(({ figure, role, query }) => ({ ...query, have: figure.answers[role]?.tag ?? "" }));
      return this.backend.ask(run, [...first, ...queries]);
    };
    const deliver = (some, answers) => some.forEach(({ figure, role, query }, i) => figure.receive(role, query, answers(i)));
    const own = wishes.filter(({ role }) => role !== "overlay");
    const overlaid = wishes.filter(({ figure, role, query }) => {
      const known = figure.answers.overlay;
      return role === "overlay" && !(known?.asked === JSON.stringify(query) && Date.now() < known.madeAt + OVERLAY_MS);
    });
    const reply = await ask(this.fixedRun, own, { kind: "contents", have: this.contentsTag ?? "" });
    if (reply.wait) this.dueAt = performance.now() + 1000 * reply.wait;
    const [contents, ...answers] = reply.answers, failure = reply.failure ?? contents.failure;
    if (!failure) await this.backend.library();
    this.showHead(reply, failure);
    if (failure) return;
    deliver(own, (i) => answers[i]);
    if (contents.data && (this.backend.refreshes || !this.makers.length)) this.takeContents(contents.data);
    this.contentsTag = contents.tag;
    if (this.runsKnownFor !== this.run) {
      this.takeRuns((await this.backend.ask(this.fixedRun, [{ kind: "runs" }])).answers[0].data);
      this.runsKnownFor = this.run;
    }
    const run = this.overlaidRun;
    if (run && overlaid.length) {
      const other = await ask(run, overlaid).catch((error) => ({ failure: error.message }));
      if (run === this.overlaidRun) deliver(overlaid, (i) => (other.failure ? other : other.answers[i]));
    }
    for (const figure of this.allFigures) {
      if (figure.isDue) figure.draw();
      figure.showAge();
    }
  }

  showHead({ run, open, reset, now, written }, failure) {
    this.wanted ||= this.isOpen !== open && !failure;
    Object.assign(this, { run, isOpen: open });
    setText(this.heading, run ? `Plots of run ${run}` : "Plots");
    setText(this.resetText, reset ? `Histograms since ${zonedText(reset)}; the run's files keep everything.` : "");
    this.restoreButton.hidden = !reset;
    this.grid.hidden = Boolean(failure);
    const unwritten = open && now - written > UNWRITTEN_SECONDS;
    const gap = unwritten ? `Nothing has been written since ${zonedText(written)}, so the histograms stand still.` : "";
    setText(this.message, failure ? `There is nothing to plot: ${failure}.` : gap);
  }
}

{
  const section = document.getElementById("plots"), carried = document.getElementById("plot-data");
  const backend = carried ? new ReportBackend(JSON.parse(carried.textContent)) : new ServerBackend();
  const storedRun = "stored" in section.dataset ? Number(new URLSearchParams(location.search).get("run")) : null;
  new Board(section, backend, storedRun);
}
