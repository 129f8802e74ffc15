// A picture is a range of a histogram. Each of its axes has the histogram's `bins`, `low` and
// `high`, the bins from `first` to `stop` that are there, and how many of those are `merged` into
// one cell. The counts of a matrix run along y first.

const ARRAY_TYPES = { uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, float64: Float64Array };

async function unpacked({ type, deflated }) {
  const bytes = Uint8Array.from(atob(deflated), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new ARRAY_TYPES[type](await new Response(stream).arrayBuffer());
}

async function withArrays(data) {
  const found = Array.isArray(data) ? data : { ...data };
  for (const key of ["counts", "edges"]) if (data[key]?.deflated) found[key] = await unpacked(data[key]);
  return found;
}

const binWidth = (axis) => (axis.high - axis.low) / axis.bins;
const binEdge = (axis, bin) => axis.low + ((axis.high - axis.low) * bin) / axis.bins;
const binPlace = (axis, value) => ((value - axis.low) / (axis.high - axis.low)) * axis.bins;
const cellCount = (axis) => Math.ceil((axis.stop - axis.first) / axis.merged);
const cellStart = (axis, cell) => Math.min(axis.first + cell * axis.merged, axis.stop);
const cellEdges = (axis) =>
  Array.from({ length: cellCount(axis) + 1 }, (_, cell) => binEdge(axis, cellStart(axis, cell)));
const edgeText = (axis, value) => valueText(value, binWidth(axis) / 1000);

// The cell that holds a value, or null.
function cellAt(axis, value) {
  const bin = Math.floor(binPlace(axis, value));
  return bin >= axis.first && bin < axis.stop ? Math.floor((bin - axis.first) / axis.merged) : null;
}

function cellText(axis, cell) {
  const first = cellStart(axis, cell), stop = cellStart(axis, cell + 1);
  const bins = stop - first > 1 ? `bins ${first} to ${stop - 1}` : `bin ${first}`;
  const [low, high] = [first, stop].map((bin) => edgeText(axis, binEdge(axis, bin)));
  return `${axis.label} ${low} to ${high} (${bins})`;
}

// The range of the bins that two values lie in, with those between them.
function wholeBins(axis, ends) {
  const [first, last] = ends.map((end) => clamp(Math.floor(binPlace(axis, end)), 0, axis.bins - 1));
  return [binEdge(axis, Math.min(first, last)), binEdge(axis, Math.max(first, last) + 1)];
}

// A report has no server to ask, so it cuts what a query wants out of the picture that it carries.
function cutPicture(picture, query) {
  const cuts = picture.axes.map((axis, index) => {
    const [range, most] = query.axes[index], cells = cellCount(axis);
    const [low, high] = (range ?? [axis.low, axis.high]).map((end) => binPlace(axis, end) / axis.merged);
    const first = clamp(Math.floor(low + 1e-6), 0, cells - 1);
    let stop = clamp(Math.ceil(high - 1e-6), first + 1, cells);
    const size = Math.ceil((stop - first) / most);
    if (!query.exact) stop = Math.min(first + size * Math.ceil((stop - first) / size), cells);
    const cut = { first: cellStart(axis, first), stop: cellStart(axis, stop), merged: axis.merged * size };
    return { first, stop, size, cells, axis: { ...axis, ...cut } };
  });
  const [x, y = { first: 0, stop: 1, size: 1, cells: 1 }] = cuts;
  const height = Math.ceil((y.stop - y.first) / y.size);
  const counts = new Float64Array(cellCount(x.axis) * height);
  for (let i = x.first; i < x.stop; i++) {
    const row = Math.floor((i - x.first) / x.size) * height;
    for (let j = y.first; j < y.stop; j++) {
      counts[row + Math.floor((j - y.first) / y.size)] += picture.counts[i * y.cells + j];
    }
  }
  return { ...picture, axes: cuts.map((cut) => cut.axis), counts };
}
