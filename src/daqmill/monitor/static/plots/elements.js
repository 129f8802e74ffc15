// Elements and texts. Strings become text nodes, so users' names are never taken for markup.

function element(name, properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

function button(text, title, onclick) {
  return element("button", { type: "button", title, onclick }, text);
}

// `choices` has pairs of a value and its text.
function menu(label, choices, value, onchange) {
  const options = choices.map(([value, text]) => element("option", { value }, text));
  const made = element("select", { title: label, ariaLabel: label }, ...options);
  return Object.assign(made, { value, onchange: () => onchange(made.value) });
}

function checkbox(text, checked, onchange) {
  const box = element("input", { type: "checkbox", checked, onchange: () => onchange(box.checked) });
  return element("label", {}, box, ` ${text}`);
}

// Text that has not changed is left alone, so that it can be selected and copied.
function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
  target.hidden = !text;
}

// Plotly reads some HTML in its labels.
const plainLabel = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

const COUNT_FORMAT = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const SHORT_FORMAT = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });
const countText = (count) => (Math.abs(count) < 10 ? SHORT_FORMAT : COUNT_FORMAT).format(count);
const clockText = (unix) => new Date(unix * 1000).toLocaleTimeString("en-GB");
// The rest of the page has the controller's time zone, which need not be the browser's.
const zonedText = (unix) => new Date(unix * 1000).toLocaleTimeString("en-GB", { timeZoneName: "short" });

// A value with enough digits to tell apart values that differ by `step`.
function valueText(value, step) {
  const digits = Math.min(Math.max(Math.ceil(-Math.log10(step)), 0), 100);
  return String(Number(value.toFixed(digits)));
}

const cssColour = (name) =>
  getComputedStyle(document.getElementById("plots")).getPropertyValue(`--${name}`).trim();
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const highest = (values) => values.reduce((top, value) => (value > top ? value : top), 0);
const sum = (values) => values.reduce((total, value) => total + value, 0);
