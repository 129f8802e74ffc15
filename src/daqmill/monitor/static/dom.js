// Small functions that find and make elements. Text is always put in as text, never as HTML.

export const byId = (id) => document.getElementById(id);

export function element(name, properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

// Shows a message in an element, with the tone "good", "warn" or "bad". No text hides the element.
export function say(id, text, tone = "") {
  Object.assign(byId(id), { textContent: text, hidden: !text }).dataset.tone = tone;
}
