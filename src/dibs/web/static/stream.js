// Shows the chosen task's stream as it is emitted. Each part of it, such as one try of a step, gets a block.

const MAX_CHUNKS = 20000;
// These are control characters, and the marks that would reverse the text around them.
const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

const card = document.getElementById("stream");
const state = document.getElementById("stream-state");
const list = card?.querySelector(".parts");
const blocks = new Map();
let [source, cursor, ended, chunks, scrolling] = [null, null, false, 0, false];

const visible = (text) =>
  text.replaceAll("\r\n", "\n").replace(UNSEEN, (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`);

// A number keeps its own digits, since JavaScript would round a large one.
const keepDigits = (_, value, parsed) => (typeof value === "number" && JSON.rawJSON ? JSON.rawJSON(parsed.source) : value);

function blockFor({ part, step }) {
  if (!blocks.has(part)) {
    const block = list.appendChild(document.createElement("div"));
    if (step !== null) block.appendChild(document.createElement("h3")).textContent = visible(step);
    blocks.set(part, block.appendChild(document.createElement("pre")));
  }
  return blocks.get(part);
}

function remove(part) {
  chunks -= blocks.get(part).childNodes.length;
  blocks.get(part).parentNode.remove();
  blocks.delete(part);
}

// Keeps the end in view, unless the reader has scrolled up. It measures once a frame, since that is slow.
function followEnd() {
  if (scrolling) return;
  scrolling = true;
  const atEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 40;
  requestAnimationFrame(() => {
    if (atEnd) list.scrollTop = list.scrollHeight;
    scrolling = false;
  });
}

function receive({ data }) {
  const chunk = JSON.parse(data, keepDigits);
  cursor = chunk.cursor;
  followEnd();
  if (chunk.reset) {
    [...blocks.keys()].filter((part) => chunk.part === null || part === chunk.part).forEach(remove);
  } else {
    // Strings are pieces of one text, as from a language model. Any other value gets a line.
    blockFor(chunk).append(visible(typeof chunk.value === "string" ? chunk.value : `${JSON.stringify(chunk.value)}\n`));
    chunks++;
  }
  if (chunks > MAX_CHUNKS) {
    const [[part, oldest]] = blocks;
    oldest.firstChild.remove();
    chunks--;
    if (!oldest.firstChild) remove(part);
    document.getElementById("stream-cut").hidden = false;
  }
  card.hidden = !blocks.size;
}

function open() {
  source = new EventSource(card.dataset.source + (cursor ? `?after=${cursor}` : ""));
  ended = false;
  source.onopen = () => (state.textContent = "live");
  source.onerror = () => (state.textContent = "reconnecting…");
  source.addEventListener("chunk", receive);
  source.addEventListener("reset", receive);
  source.addEventListener("end", () => {
    source.close();
    ended = true;
    state.textContent = "ended";
  });
}

// A browser has few connections to a server, so a hidden tab gives up its own. A replay continues an ended stream.
function sync() {
  const isClosed = !source || source.readyState === EventSource.CLOSED;
  if (document.hidden) source?.close();
  else if (isClosed && (!ended || document.querySelector("[data-unfinished]"))) open();
}

if (card) {
  sync();
  setInterval(sync, 2000);
}
