const byId = (id) => document.getElementById(id);

/** Append a new element with these properties to `parent`, and return it. */
function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

/** A count with its noun, such as "1 photo" or "1,200 photos". */
function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}
