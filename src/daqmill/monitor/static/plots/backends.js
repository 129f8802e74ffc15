// Where the numbers come from. `ask` takes a run, or null for the latest, and a list of queries.

// A request has at most this many queries, so that its address is short enough for any proxy.
const QUERIES_A_REQUEST = 16;
// This is longer than the server waits for the tap, so that the server's reason comes first.
const ANSWER_TIMEOUT_MS = 6000;

// A report carries this script too, so it is no module, and imports one only when it has a server.
const request = async (...given) => (await import("./requests.js")).request(...given);

class ServerBackend {
  refreshes = true;

  async ask(run, queries) {
    const requests = [];
    for (let at = 0; at < queries.length; at += QUERIES_A_REQUEST) {
      const ask = JSON.stringify({ run, queries: queries.slice(at, at + QUERIES_A_REQUEST) });
      const signal = AbortSignal.timeout(ANSWER_TIMEOUT_MS);
      requests.push(request(`plots?${new URLSearchParams({ ask })}`, { signal }));
    }
    const parts = await Promise.all(requests), answers = parts.flatMap((part) => part.answers);
    for (const answer of answers) answer.data &&= await withArrays(answer.data);
    return { ...(parts.find((part) => part.failure) ?? parts[0]), answers };
  }

  async command(name) {
    await request(`histograms/${name}`, { method: "POST" });
  }

  // The library is large, so it is loaded only when there is something to draw.
  library() {
    return (this.loading ??= new Promise((onload, reject) => {
      const onerror = () => {
        this.loading = null;
        reject(new Error("the plotting library could not be loaded"));
      };
      document.head.append(element("script", { src: "plotly.js", onload, onerror }));
    }));
  }
}

class ReportBackend {
  refreshes = false;

  constructor(carried) {
    this.carried = carried;
    this.histograms = new Map(carried.histograms);
  }

  async ask(_, queries) {
    const answers = queries.map(async (query) => ({ age: 0, data: await this.answer(query) }));
    return { run: this.carried.run, answers: await Promise.all(answers) };
  }

  async answer(query) {
    if (query.kind === "runs") return [];
    if (query.kind === "contents") return this.carried.contents;
    if (query.kind === "rates") return withArrays(this.carried.rates[query.of]);
    this.histograms.set(query.name, await withArrays(this.histograms.get(query.name)));
    return cutPicture(this.histograms.get(query.name), query);
  }

  async library() {}
}
