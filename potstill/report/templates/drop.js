const PHOTOS_PER_REQUEST = 32;
const FORM_BYTES_PER_PHOTO = 1024;

let chosen = [];
/** The controller of the newest upload. Each new upload aborts the one before it. */
let newest = new AbortController();

function showError(text) {
  Object.assign(byId("error"), { textContent: text, hidden: !text });
}

function addCard(gallery, file, row, lines) {
  const figure = add(gallery, "figure");
  const address = URL.createObjectURL(file);
  const image = add(figure, "img", { src: address, alt: "" });
  image.onload = () => URL.revokeObjectURL(address);
  image.onerror = () => {
    URL.revokeObjectURL(address);
    image.replaceWith(add(figure, "div", { className: "absent", textContent: "No preview" }));
  };
  if (row.error) add(figure, "div", { textContent: row.error, className: "bad" });
  else for (const line of lines) add(figure, "div", { textContent: line });
  add(figure, "small", { textContent: file.name });
}

function answers(row) {
  const heads = Object.keys(row).filter((head) => `${head}_confidence` in row);
  const lines = heads.map((head) => {
    const confidences = [row[`${head}_confidence`]].flat();
    const labels = [row[head] ?? []].flat().map((label, at) => `${label} ${Math.round(100 * confidences[at])}%`);
    return `${head}: ${labels.join(", ") || "no label"}`;
  });
  return row.unfamiliar === true ? [...lines, "Unlike the training photos"] : lines;
}

function tokenHeader() {
  if (!byId("token")) return {};
  const token = byId("token").value.trim();
  if (!token) throw new Error("Enter the token.");
  // A header holds bytes, and the server compares them with the token's UTF-8.
  return { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` };
}

/** The server's JSON answer. With `files` the request is an upload. */
async function ask(endpoint, signal, files) {
  const request = { headers: tokenHeader(), signal };
  if (files) {
    Object.assign(request, { method: "POST", body: new FormData() });
    for (const file of files) request.body.append("files", file);
  }
  const reply = await fetch(endpoint, request).catch(() => {
    throw new Error("The upload failed. Check that the server is running and the files still exist, and try again.");
  });
  if (reply.status === 401) throw new Error("That token is wrong.");
  const answer = await reply.json().catch(() => null);
  signal.throwIfAborted();
  if (!reply.ok || !answer) throw new Error(answer?.detail ?? `The server answered with status ${reply.status}.`);
  return answer;
}

/** The files in order, in lists of at most `most` that each fit into one request. */
function batches(files, most, limits) {
  const lists = [];
  let bytes = Infinity;
  for (const file of files) {
    const size = file.size + FORM_BYTES_PER_PHOTO;
    if (size > limits.bytes) throw new Error(`${file.name} is over the server's limit of ${limits.bytes >> 20} MB.`);
    if (bytes + size > limits.bytes || lists.at(-1).length === most) {
      lists.push([]);
      bytes = 0;
    }
    lists.at(-1).push(file);
    bytes += size;
  }
  return lists;
}

async function showLabels(files, limits, signal) {
  const gallery = add(byId("results"), "div", { className: "gallery" });
  for (const batch of batches(files, Math.min(PHOTOS_PER_REQUEST, limits.images, limits.queue), limits)) {
    const { predictions } = await ask("predict", signal, batch);
    predictions.forEach((row, at) => addCard(gallery, batch[at], row, answers(row)));
    byId("status").textContent = `Labelled ${gallery.children.length} of ${counted(files.length, "photo")}…`;
  }
}

async function showRooms(files, limits, signal) {
  if (batches(files, limits.images, limits).length > 1) {
    throw new Error(`A tour takes at most ${limits.images} photos and ${limits.bytes >> 20} MB. Choose fewer.`);
  }
  const { rooms, photos } = await ask("tour", signal, files);
  for (const room of rooms) {
    add(byId("results"), "h3", { textContent: room.name });
    const gallery = add(byId("results"), "div", { className: "gallery" });
    photos.forEach((row, at) => row.room === room.name && addCard(gallery, files[at], row, []));
  }
}

/** Show the answers for these files, or for a promise of files, in place of whatever is shown. */
async function send(coming) {
  newest.abort();
  const { signal } = (newest = new AbortController());
  byId("results").replaceChildren();
  byId("status").textContent = "Working…";
  showError("");
  try {
    const files = await coming;
    signal.throwIfAborted();
    chosen = files;
    if (!files.length) throw new Error("There are no photos in that. Drop image files, or a folder that holds some.");
    // The server cuts off an upload that it refuses, and the browser may then hide the reason. So ask first.
    const { limits } = await ask("model", signal);
    await (byId("tour")?.checked ? showRooms : showLabels)(files, limits, signal);
    byId("status").textContent = `${counted(files.length, "photo")}. The server keeps none.`;
  } catch (error) {
    if (signal.aborted) return;
    const shown = document.querySelectorAll("figure").length;
    byId("status").textContent = shown ? `Only the first ${shown} of ${counted(chosen.length, "photo")} were labelled.` : "";
    showError(error.message);
  }
}

/** The images in a dropped folder, at any depth, in name order. */
async function imagesIn(folder) {
  const reader = folder.createReader();
  const next = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  const entries = [];
  for (let some = await next(); some.length; some = await next()) entries.push(...some);
  entries.sort((first, second) => first.name.localeCompare(second.name, "en", { numeric: true }));
  const found = entries.filter((entry) => !entry.name.startsWith(".")).map((entry) => {
    if (entry.isDirectory) return imagesIn(entry);
    const isImage = SUFFIXES.some((suffix) => entry.name.toLowerCase().endsWith(suffix));
    return isImage ? new Promise((resolve, reject) => entry.file(resolve, reject)) : [];
  });
  return (await Promise.all(found)).flat();
}

document.addEventListener("change", ({ target }) => {
  if (target.files?.length) {
    send([...target.files]);
    target.value = ""; // Otherwise choosing the same files again would be no change.
  } else if (!target.files && chosen.length) {
    send(chosen);
  }
});
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  const found = [...event.dataTransfer.items].filter((item) => item.kind === "file").map((item) => {
    const entry = item.webkitGetAsEntry();
    return entry?.isDirectory ? imagesIn(entry) : item.getAsFile();
  });
  send(Promise.all(found).then((lists) => lists.flat()));
});
