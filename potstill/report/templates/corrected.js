// The corrected table: the original's bytes, with the decided cells replaced and the dropped rows cut out.

function asCell(text) {
  const { formula, separator } = review.table;
  const safe = new RegExp(`^${formula}`).test(text) ? `'${text}` : text;
  return safe.includes(separator) || /["\r\n]/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
}

/** By column, the texts that give an item these labels. */
function labelTexts(item, labels) {
  const { multi } = review.heads[item.head];
  const { column, joints, flags, words } = review.table.notations[item.head];
  if (flags) {
    // A tag that nobody has judged stays unknown.
    const isTouched = (name) => !multi || labels.includes(name) !== item.labels.includes(name);
    const touched = Object.keys(flags).filter(isTouched);
    return Object.fromEntries(touched.map((name) => [flags[name], words[Number(labels.includes(name))]]));
  }
  if (!labels.length) return { [column]: item.isPartial ? "?" : "-" };
  const [before, between, after] = joints;
  return { [column]: before + (multi && item.isPartial ? [...labels, "?"] : labels).join(between) + after };
}

/** For each place in the file that changes, its span and its new text, in the file's order. */
function edits() {
  const byStart = new Map();
  const replace = (span, text) => byStart.set(span[0], { span, text });
  for (const item of review.items.filter(isDecided)) {
    const { rows } = review.photos[item.photo];
    const labels = chosenLabels(item);
    if (isDropped(item)) {
      for (const { span } of rows) replace(span, "");
    } else if (labels.length || (item.isReadable && review.heads[item.head].multi)) {
      // A photo's rows may disagree, and keeping its label settles that.
      const texts = isChanged(item) || rows.length > 1 ? labelTexts(item, labels) : {};
      Object.assign(texts, review.table.whenChecked, isChanged(item) && review.table.whenChanged);
      for (const { cells } of rows) {
        for (const [column, text] of Object.entries(texts)) replace(cells[column], asCell(text));
      }
    }
  }
  return [...byStart.values()].sort((first, second) => first.span[0] - second.span[0]);
}

function corrected(original) {
  const parts = [];
  let position = 0;
  for (const { span, text } of edits()) {
    parts.push(original.slice(position, span[0]), text);
    position = span[1];
  }
  return new Blob([...parts, original.slice(position)], { type: "text/csv" });
}

function embeddedTable() {
  const characters = atob(review.table.gzip);
  const bytes = new Uint8Array(characters.length).map((_, at) => characters.charCodeAt(at));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).blob();
}

/** The file's content, if it is the table that the page was made from. */
async function chosenTable(file) {
  const content = await file.arrayBuffer();
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", content));
  if ([...digest].map((byte) => byte.toString(16).padStart(2, "0")).join("") !== review.table.digest) {
    throw new Error(`${file.name} is not the table that this page was made from, or it has changed. Choose the original.`);
  }
  return new Blob([content]);
}
