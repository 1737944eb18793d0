// What the reviewer has decided. The browser keeps it under the table's digest, so it outlives the page, and is never
// applied to another table. A label belongs to a photo and a head, and dropping to the whole photo.

const KEY_PREFIX = `potstill ${review.table.digest} `;
const unsaved = new Map();
const undoSteps = [];

const labelKey = (item) => `${item.photo} label ${item.head}`;
const dropKey = (item) => `${item.photo} dropped`;

function recall(key) {
  if (unsaved.has(key)) return unsaved.get(key);
  try {
    return JSON.parse(localStorage.getItem(KEY_PREFIX + key));
  } catch {
    return null;
  }
}

function remember(key, value) {
  try {
    if (value === null) localStorage.removeItem(KEY_PREFIX + key);
    else localStorage.setItem(KEY_PREFIX + key, JSON.stringify(value));
    unsaved.delete(key);
  } catch {
    unsaved.set(key, value);
  }
}

const isDropped = (item) => recall(dropKey(item)) === true;
/** The classes that the reviewer gave the item, or null if they have not. */
const chosenLabels = (item) => recall(labelKey(item));
const isDecided = (item) => isDropped(item) || chosenLabels(item) !== null;

function isChanged(item) {
  const labels = chosenLabels(item) ?? item.labels;
  return labels.length !== item.labels.length || labels.some((label) => !item.labels.includes(label));
}

/** Give the item these labels, or with null drop its photo. */
function decide(item, labels) {
  undoSteps.push({ item, before: [labelKey(item), dropKey(item)].map((key) => [key, recall(key)]) });
  remember(labelKey(item), labels);
  remember(dropKey(item), labels === null ? true : null);
}

/** Take back the last decision, and return the item that it was about. */
function undo() {
  const { item, before } = undoSteps.pop();
  for (const [key, value] of before) remember(key, value);
  return item;
}
