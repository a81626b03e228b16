// Keeps the parts marked data-live fresh. Every page works without this file.

const INTERVAL = 2000;
const stale = document.getElementById("stale");
const held = document.getElementById("held");
const drawn = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part.id, part.outerHTML]));
let pressing = false;

// Returns whether an update would put something else where someone is pointing, selecting or typing.
function wouldDisturb(part, fresh) {
  const differ = (selector, name) => {
    const list = (within) => [...within.querySelectorAll(selector)].map((each) => each.getAttribute(name));
    const after = list(fresh);
    return list(part).some((value, index) => value !== after[index]);
  };
  const selection = getSelection();
  const reading = part.querySelector("details[open]") || (!selection.isCollapsed && selection.containsNode(part, true));
  const acting =
    part.querySelector("button:hover, .button:hover, form :focus-visible, input:checked") ||
    [...part.querySelectorAll("input:not([type]), textarea")].some((field) => field.value);
  return ((reading || acting) && differ("[data-key]", "data-key")) || (acting && differ("form", "action"));
}

// Changes only what differs, so that selections, typed text, scroll positions and open details survive.
function update(node, fresh) {
  if (node.nodeName !== fresh.nodeName) return node.replaceWith(fresh);
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== fresh.data) node.data = fresh.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  updateChildren(node, [...fresh.childNodes]);
}

const keyOf = (node) => node.getAttribute?.("data-key") ?? node.getAttribute?.("action") ?? null;

// A row or a form is matched by its key, so it keeps its own state when a neighbour comes or goes.
function updateChildren(parent, wanted) {
  const keys = new Set([null, ...wanted.map(keyOf)]);
  [...parent.childNodes].filter((child) => !keys.has(keyOf(child))).forEach((child) => child.remove());
  const left = [...parent.childNodes];
  for (const fresh of wanted) {
    const key = keyOf(fresh);
    const index = left.findIndex((child) => keyOf(child) === key);
    if (index < 0 || (key === null && index > 0)) {
      parent.insertBefore(fresh, left[0] ?? null);
    } else {
      left.splice(0, index).forEach((child) => child.remove());
      update(left.shift(), fresh);
    }
  }
  left.forEach((child) => child.remove());
}

async function refresh() {
  const response = await fetch(source, { signal: AbortSignal.timeout(20000) }).catch(() => null);
  if (!response) throw new Error("the server does not answer");
  if (response.status === 401) return location.reload();
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok) throw new Error(page.getElementById("cause")?.textContent ?? `status ${response.status}`);
  let holding = false;
  for (const [id, html] of drawn) {
    const [part, fresh] = [document.getElementById(id), page.getElementById(id)];
    if (!fresh || fresh.outerHTML === html || pressing) continue;
    if (wouldDisturb(part, fresh)) {
      holding = true;
    } else {
      drawn.set(id, fresh.outerHTML);
      update(part, fresh);
    }
  }
  held.hidden = !holding;
}

// A long search or count comes in parts. Returns the address of its next part, if that has not been drawn.
function nextPart() {
  const next = document.querySelector("[data-continue]")?.href;
  return next === source ? undefined : next;
}

function refreshLater(wait) {
  // A page with nothing live of its own, such as a count to confirm, is not drawn again.
  if (document.querySelector("main [data-live]:not(#pauses)")) setTimeout(keepFresh, wait);
}

async function keepFresh() {
  let wait = INTERVAL;
  if (!document.hidden) {
    try {
      const began = performance.now();
      source = nextPart() ?? source;
      await refresh();
      // A page that is costly to draw is drawn less often.
      wait = nextPart() ? 0 : Math.min(Math.max(wait, 5 * (performance.now() - began)), 5 * INTERVAL);
      stale.hidden = true;
    } catch (error) {
      stale.textContent = `This page is out of date: ${error.message}`;
      stale.hidden = false;
    }
  }
  refreshLater(wait);
}

addEventListener("pointerdown", () => (pressing = true));
for (const type of ["pointerup", "pointercancel", "contextmenu"]) addEventListener(type, () => (pressing = false));
addEventListener("change", ({ target }) => target.matches("select") && target.form.requestSubmit());
addEventListener("submit", (event) => {
  const { method, dataset } = event.target;
  // A double click is one request.
  const repeated = method === "post" && event.timeStamp - dataset.sentAt < INTERVAL;
  if (repeated || (dataset.confirm && !confirm(dataset.confirm))) return event.preventDefault();
  dataset.sentAt = event.timeStamp;
});

// After Back, a browser restores the filter that was chosen last, beside the list from before that choice.
addEventListener("pageshow", () => setTimeout(() => document.querySelector("form[role=search]")?.reset()));

// A reload or a shared link should not repeat the notice.
const address = new URL(location);
for (const name of ["done", "count"]) address.searchParams.delete(name);
history.replaceState(null, "", address);
let source = address.href;

// Where there is too little room, bring the current tab and the current task into view.
for (const current of document.querySelectorAll("[aria-current], .graph .current")) {
  const scroller = current.closest(".scroll, nav");
  const [box, frame] = [current, scroller].map((each) => each.getBoundingClientRect());
  scroller.scrollLeft = box.x + box.width / 2 - frame.x - frame.width / 2;
  scroller.scrollTop = box.y + box.height / 2 - frame.y - frame.height / 2;
}

refreshLater(nextPart() ? 0 : INTERVAL);
