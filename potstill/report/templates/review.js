// The page: a card for each item, and the dialog in which one is decided.

const DIGIT_KEYS = 9;
const { items, photos, heads } = review;
const dialog = byId("dialog");
const cards = [];
/** The open item's position, and for a multi-label head the tags that are ticked. */
let at = 0;
let ticked = [];

function labelText(item, labels) {
  return labels.join(", ") || (heads[item.head].multi ? "no tags" : "not labelled");
}

function placeText(photo) {
  return photo.line ? `${photo.name}, row ${photo.line}` : photo.name;
}

function decisionText(item) {
  if (isDropped(item)) return "Dropped";
  if (isChanged(item)) return `Changed to ${labelText(item, chosenLabels(item))}`;
  return isDecided(item) ? "Kept" : "";
}

function addPicture(parent, photo, loading) {
  if (photo.picture) add(parent, "img", { loading, src: photo.picture, alt: "" });
  else add(parent, "span", { className: "absent", textContent: "No preview" });
}

function showProblem(text) {
  Object.assign(byId("problem"), { textContent: text, hidden: !text });
}

function addCards() {
  for (const [section, members] of Map.groupBy(items, (item) => item.section)) {
    const total = review.totals[section];
    const count = members.length < total ? `${members.length} of ${total}` : total;
    add(byId("sections"), "h2", { textContent: `${section} (${count})` });
    const gallery = add(byId("sections"), "div", { className: "gallery" });
    for (const item of members) {
      const card = add(gallery, "button", { className: "suspect", onclick: () => show(items.indexOf(item)) });
      addPicture(card, photos[item.photo], "lazy");
      if (item.isReadable) add(card, "span", { textContent: `${item.head}: ${labelText(item, item.labels)}` });
      if (item.suggestion) add(card, "span", { textContent: `suggested: ${labelText(item, item.suggestion)}` });
      add(card, "small", { textContent: placeText(photos[item.photo]) });
      add(card, "b");
      cards.push(card);
    }
  }
}

function showProgress() {
  items.forEach((item, position) => {
    cards[position].lastChild.textContent = decisionText(item);
    cards[position].classList.toggle("decided", isDecided(item));
    cards[position].classList.toggle("dropped", isDropped(item));
  });
  const decided = items.filter(isDecided);
  const changed = decided.filter((item) => !isDropped(item) && isChanged(item)).length;
  const dropped = new Set(decided.filter(isDropped).map((item) => item.photo)).size;
  byId("progress").textContent = `${decided.length} of ${items.length} reviewed: ${changed} changed, ${dropped} dropped`;
  byId("bar").hidden = !items.length;
  if (unsaved.size) showProblem("This browser cannot store your decisions. Download the table before you leave the page.");
}

function showPictures(item) {
  byId("pictures").replaceChildren();
  for (const shown of [item, ...item.copies.map((copy) => ({ ...copy, head: item.head }))]) {
    const figure = add(byId("pictures"), "figure");
    addPicture(figure, photos[shown.photo], "eager");
    const caption = add(figure, "figcaption");
    if (item.copies.length) {
      const facts = [shown === item ? "This photo" : "", labelText(shown, shown.labels), decisionText(shown)];
      add(caption, "div", { textContent: facts.filter(Boolean).join(" · ") });
    }
    add(caption, "small", { textContent: placeText(photos[shown.photo]) });
  }
}

/** The classes that the digit keys stand for: all in a fixed order, or else the likeliest or those searched for. */
function offeredClasses(item) {
  const { classes } = heads[item.head];
  const words = byId("search").value.trim().toLowerCase();
  if (classes.length <= DIGIT_KEYS) return classes;
  if (!words) return [...new Set([...(item.suggestion ?? []), ...item.labels, ...item.likeliest, ...ticked])];
  const found = classes.filter((name) => name.toLowerCase().includes(words));
  return found.sort((first, second) => first.length - second.length).slice(0, DIGIT_KEYS);
}

function showClasses() {
  const item = items[at];
  byId("classes").replaceChildren();
  offeredClasses(item).forEach((name, position) => {
    const button = add(byId("classes"), "button", { onclick: () => pick(name) });
    if (position < DIGIT_KEYS) add(button, "kbd", { textContent: position + 1 });
    button.append(name);
    if (heads[item.head].multi) button.ariaPressed = ticked.includes(name);
  });
}

function show(position) {
  at = (position + items.length) % items.length;
  const item = items[at];
  const { multi, classes } = heads[item.head];
  ticked = chosenLabels(item) ?? item.labels;
  byId("position").textContent = `${at + 1} of ${items.length}`;
  byId("section").textContent = item.section;
  byId("remarks").textContent = item.remarks.join(" ");
  byId("label").replaceChildren();
  if (item.isReadable) byId("label").append(`${item.head}: `, add(byId("label"), "b", { textContent: labelText(item, item.labels) }));
  add(byId("label"), "span", { textContent: ` ${decisionText(item)}`, className: isDropped(item) ? "bad" : "good" });
  byId("suggestion").textContent = labelText(item, item.suggestion ?? []);
  byId("invitation").textContent = multi ? "Or choose its tags:" : "Or choose its class:";
  byId("accept").hidden = !item.suggestion;
  byId("choice").hidden = !item.isReadable;
  byId("save").hidden = !multi;
  byId("undo").disabled = !undoSteps.length;
  Object.assign(byId("search"), { hidden: classes.length <= DIGIT_KEYS, value: "" });
  showPictures(item);
  showClasses();
  if (!dialog.open) dialog.showModal();
  dialog.focus();
}

/** Open the first undecided item from this position on, or close the dialog if none is left. */
function showUndecided(from) {
  const steps = items.findIndex((_, step) => !isDecided(items[(from + step) % items.length]));
  if (steps >= 0) return show(from + steps);
  dialog.close();
  byId("download").focus();
}

function answer(labels) {
  decide(items[at], labels);
  showProgress();
  showUndecided(at + 1);
}

function pick(name) {
  if (!heads[items[at].head].multi) return answer([name]);
  ticked = ticked.includes(name) ? ticked.filter((tag) => tag !== name) : [...ticked, name];
  byId("search").value = "";
  showClasses();
  dialog.focus();
}

async function download(original) {
  try {
    const href = URL.createObjectURL(corrected(await original));
    Object.assign(document.createElement("a"), { href, download: review.table.copyName }).click();
    showProblem("");
    byId("saved").hidden = false;
    byId("saved").scrollIntoView({ block: "center" });
  } catch (error) {
    showProblem(error.message);
  }
}

const ACTIONS = {
  start: () => show(Math.max(0, items.findIndex((item) => !isDecided(item)))),
  download: () => (review.table.gzip ? download(embeddedTable()) : byId("original").click()),
  previous: () => show(at - 1),
  next: () => show(at + 1),
  close: () => dialog.close(),
  accept: () => answer(items[at].suggestion),
  keep: () => answer(items[at].labels),
  drop: () => answer(null),
  save: () => answer(ticked),
  undo: () => {
    show(items.indexOf(undo()));
    showProgress();
  },
};
const KEYS = { a: "accept", k: "keep", d: "drop", u: "undo", arrowleft: "previous", arrowright: "next" };

/** What a key does in the dialog: a button to click, or the search field. */
function controlFor({ key, target }) {
  const classButtons = byId("classes").children;
  if (target === byId("search")) return key === "Enter" && target.value.trim() ? classButtons[0] : null;
  if (key === "Enter") return target === dialog ? byId("save") : null;
  if (key.toLowerCase() === "c") return byId("search");
  return /^[1-9]$/.test(key) ? classButtons[key - 1] : byId(KEYS[key.toLowerCase()]);
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  // With the dialog closed, the last decision can still be taken back.
  if (!dialog.open) return event.key.toLowerCase() === "u" && undoSteps.length && ACTIONS.undo();
  const control = controlFor(event);
  if (!control?.checkVisibility()) return;
  event.preventDefault();
  // A key that is held down must not decide about photos that nobody has seen.
  if (event.repeat && !event.key.startsWith("Arrow")) return;
  if (control === byId("search")) control.focus();
  else control.click();
});
for (const [id, action] of Object.entries(ACTIONS)) byId(id).onclick = action;
byId("search").oninput = showClasses;
byId("original")?.addEventListener("change", ({ target }) => {
  download(chosenTable(target.files[0]));
  target.value = "";
});
addEventListener("storage", showProgress);
addCards();
showProgress();
