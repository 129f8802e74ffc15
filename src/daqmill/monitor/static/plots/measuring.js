// What is read off a marked range or a polygon.

// The background under a peak is the line through the means of this many bins at each end.
const BACKGROUND_BINS = 3;
const FWHM_A_SIGMA = 2 * Math.sqrt(2 * Math.LN2);

// Each count stands at the centre of its bin, as in ROOT's GetMean and GetStdDev.
function peakText(axis, counts, lessBackground) {
  const edges = cellEdges(axis), centres = Array.from(counts, (_, i) => (edges[i] + edges[i + 1]) / 2);
  const net = lessBackground ? withoutBackground(centres, counts) : Array.from(counts), total = sum(net);
  const parts = [`${countText(sum(counts))} counts`];
  if (lessBackground) parts.push(`${countText(Math.abs(total) < 100 ? total : Math.round(total))} above the background`);
  const centroid = sum(net.map((count, i) => count * centres[i])) / total;
  const sigma = Math.sqrt(sum(net.map((count, i) => count * (centres[i] - centroid) ** 2)) / total);
  // Digits far below the statistical error of the centroid would only be noise.
  const text = (value) => valueText(value, Math.max(binWidth(axis) / 1000, sigma / Math.sqrt(total) / 20 || 0));
  if (total > 0) parts.push(`centroid\u00a0${text(centroid)}`);
  if (total > 0 && sigma >= 0) parts.push(`σ\u00a0${text(sigma)}`, `FWHM\u00a0${text(FWHM_A_SIGMA * sigma)}`);
  const merged = axis.merged > 1 ? ` (from bins merged by ${axis.merged})` : "";
  return `${edgeText(axis, edges[0])} to ${edgeText(axis, edges.at(-1))}: ${parts.join(", ")}${merged}`;
}

function withoutBackground(centres, counts) {
  const bins = clamp(Math.floor(counts.length / 2), 1, BACKGROUND_BINS);
  const means = (values) => [sum(values.slice(0, bins)) / bins, sum(values.slice(-bins)) / bins];
  const [left, right] = means(centres), [atLeft, atRight] = means(counts);
  const slope = right > left ? (atRight - atLeft) / (right - left) : 0;
  return centres.map((centre, i) => counts[i] - atLeft - slope * (centre - left));
}

// A polygon has corners [x, y], and a range has two ends. JSON writes these as TOML does.
function gateToml(histogram, axes, key, values) {
  const quantities = axes.map((axis, index) => `${"xy"[index]} = ${JSON.stringify(axis.label)}`);
  const list = JSON.stringify(values).replaceAll(",", ", ");
  return [`[gates.${histogram}_gate]`, ...quantities, `${key} = ${list}`].join("\n");
}
