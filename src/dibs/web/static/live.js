// Keeps the parts marked data-live fresh. Every page works without this file.

const INTERVAL = 2000;
const stale = document.getElementById("stale");
const drawn = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part.id, part.innerHTML]));
let pressing = false;

// Replacing a part would take away what someone is typing, selecting or about to press.
function inUse(part) {
  const selection = getSelection();
  return (
    part.querySelector(":focus-visible, input:focus, input:checked, details[open], button:hover") ||
    [...part.querySelectorAll("input:not([type])")].some((input) => input.value) ||
    (!selection.isCollapsed && selection.containsNode(part, true))
  );
}

function replace(part, fresh) {
  const scrollers = (within) => [...within.querySelectorAll(".scroll, pre")];
  const offsets = scrollers(part).map((each) => [each.scrollLeft, each.scrollTop]);
  drawn.set(part.id, fresh.innerHTML);
  part.className = fresh.className;
  part.replaceChildren(...fresh.childNodes);
  scrollers(part).forEach((each, index) => offsets[index] && each.scrollTo(...offsets[index]));
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(20000) }).catch(() => null);
  if (!response) throw new Error("the server does not answer");
  if (response.status === 401) return location.reload();
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok) throw new Error(page.getElementById("cause")?.textContent ?? `status ${response.status}`);
  for (const [id, html] of drawn) {
    const [part, fresh] = [document.getElementById(id), page.getElementById(id)];
    if (fresh && fresh.innerHTML !== html && !pressing && !inUse(part)) replace(part, fresh);
  }
}

async function keepFresh() {
  if (!document.hidden) {
    try {
      await refresh();
      stale.hidden = true;
    } catch (error) {
      stale.textContent = `This page is out of date: ${error.message}`;
      stale.hidden = false;
    }
  }
  setTimeout(keepFresh, INTERVAL);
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

// A reload or a shared link should not repeat the notice.
const address = new URL(location);
for (const name of ["done", "count"]) address.searchParams.delete(name);
history.replaceState(null, "", address);

// On a narrow screen, bring the current tab and the current task into view.
for (const current of document.querySelectorAll("[aria-current], .graph .current")) {
  const scroller = current.closest(".scroll, nav");
  const [box, frame] = [current, scroller].map((each) => each.getBoundingClientRect());
  scroller.scrollLeft = box.x + box.width / 2 - frame.x - frame.width / 2;
}

setTimeout(keepFresh, INTERVAL);
