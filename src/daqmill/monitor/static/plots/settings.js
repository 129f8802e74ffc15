// What this viewer has chosen. The browser keeps it for each page, so it survives a reload.

const SETTINGS_KEY = `daqmill plots ${location.pathname}`;
let allSettings = {};
try {
  allSettings = JSON.parse(localStorage.getItem(SETTINGS_KEY)) ?? {};
} catch {
  // The browser forbids storage. The choices then last until the page is closed.
}

const settingsOf = (key) => (allSettings[key] ??= {});

function saveSettings() {
  try {
    localStorage.setItem(SETTINGS_KEY, JSON.stringify(allSettings));
  } catch {
    // See above.
  }
}
