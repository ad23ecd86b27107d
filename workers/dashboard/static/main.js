// How the controls change the view.

import { Charts } from "./charts.js";
import { Refusal, get } from "./data.js";
import { load, parts, showFrame, shown, start } from "./loading.js";
import { readTheme } from "./paint.js";
import { RackMap } from "./rackmap.js";
import { byId, timestamp } from "./text.js";
import { TimeBar } from "./timebar.js";
import { GROUPS, readAddress, setView, view } from "./view.js";

const NEW_LIST = { only: "all", page: 1 };
const find = byId("find");
/** While a search is being typed: the list that was open before it. */
let beforeSearch = null;
/** What had the focus before the selection took it. */
let opener = null;
/** Whether the address has brought a selection, and the reader has touched nothing since. */
let arriving = true;
/** Presses of Previous and Next take turns, so that each starts where the last one ended. */
let stepping = Promise.resolve();

/** With `step`, the browser's Back button undoes the change. */
function change(fields, step = false) {
  if (["tab", "page", "only", "q"].some((name) => name in fields)) byId("rows").scrollTop = 0;
  setView(fields, step);
  showControls();
  load();
}

function showControls() {
  const fitting = [...byId("only").children].filter((button) => button.dataset.tabs.includes(view.tab));
  if (!fitting.some((button) => button.value === view.only)) view.only = "all";
  for (const button of byId("only").children) button.hidden = !fitting.includes(button);
  for (const id of Object.keys(GROUPS)) {
    for (const button of byId(id).children) button.ariaPressed = button.value === view[id];
  }
  byId("latest").ariaPressed = view.at === null;
  byId("map").hidden = byId("map-tools").hidden = view.tab !== "racks";
  byId("list").hidden = view.tab === "racks";
  byId("only").hidden = !fitting.length;
  if (find.value !== view.q) find.value = view.q;
}

function go(at) {
  parts.timeBar.pause();
  byId("goto-error").textContent = "";
  byId("goto").ariaInvalid = null;
  change({ at: at === null ? null : String(at) }, true);
}

/** It asks afresh, since the events on the screen may still be those of the view before. */
async function stepTo(direction) {
  const feed = await get("feed", { at: view.at, filter: view.filter, ...view.selection }).catch(() => null);
  if (feed?.[direction]) go(feed[direction]);
}

/** The selection takes the focus. On a phone it goes to the top, as it grows when its facts arrive. */
function open(selection) {
  if (!byId("selection").contains(document.activeElement)) opener = document.activeElement;
  change({ selection }, true);
  byId("selection").focus({ preventScroll: true });
  byId("selection").scrollIntoView();
}

function deselect() {
  const hadFocus = byId("selection").contains(document.activeElement);
  change({ selection: null }, true);
  if (hadFocus) (opener?.isConnected && opener.checkVisibility() ? opener : find).focus();
}

function endSearch() {
  change({ ...beforeSearch, q: "" });
  beforeSearch = null;
}

find.oninput = () => {
  if (!find.value) return endSearch();
  beforeSearch ??= { tab: view.tab, only: view.only, page: view.page };
  change({ q: find.value, page: 1, tab: view.tab === "racks" ? "jobs" : view.tab });
};

/** A search that finds nothing in the open list moves on to a list in which it does. */
parts.onFound = ({ counts, tab, maintenance }) => {
  const better = Object.keys(counts).find((each) => counts[each]);
  if (beforeSearch && tab === view.tab && !counts[tab] && !maintenance.length && better) change({ tab: better, ...NEW_LIST });
};

/** On a phone the selection lies below the lists, which push it down as they arrive. */
parts.onText = () => arriving && view.selection && byId("selection").scrollIntoView();
for (const input of ["pointerdown", "wheel", "keydown"]) addEventListener(input, () => (arriving = false), { passive: true });

/** Enter opens the thing that has exactly this name. Otherwise the list of matches stays. */
byId("find-form").onsubmit = async (event) => {
  event.preventDefault();
  const text = find.value;
  const kind = await get("kind", { at: view.at, name: text.trim() }).catch(() => null);
  if (!kind || find.value !== text) return;
  endSearch();
  open({ kind, name: text.trim() });
};

/** The server checks the point first, so that a typing error changes nothing. */
byId("goto-form").onsubmit = async (event) => {
  event.preventDefault();
  const text = byId("goto").value.trim();
  if (!text || !shown.frame) return;
  const day = timestamp(shown.frame.time_ms).slice(0, 10);
  const at = /^\d\d?:\d\d/.test(text) ? `${day} ${text.replace(/^\d:/, "0$&")}` : text.replace(/^(\d{1,3}(,\d{3})+)$/, (n) => n.replaceAll(",", ""));
  try {
    await get("check", { at });
    byId("goto").value = "";
    go(at);
  } catch (error) {
    byId("goto-error").textContent = `Nothing has changed: ${error instanceof Refusal ? error.message : "the server does not answer"}.`;
    byId("goto").ariaInvalid = true;
  }
};
byId("goto").oninput = () => {
  byId("goto-error").textContent = "";
  byId("goto").ariaInvalid = null;
};

document.body.onclick = (event) => {
  const given = event.target.closest("a")?.dataset.change;
  if (!given || event.ctrlKey || event.metaKey || event.shiftKey) return; // those open a new tab or window
  event.preventDefault();
  const fields = JSON.parse(given);
  if (fields.at) return go(fields.at);
  if (fields.selection) return open(fields.selection);
  beforeSearch = null;
  change(fields, true);
  if (fields.tab) byId("rows").focus();
  else byId("browser").scrollIntoView({ block: "nearest" });
};

for (const id of Object.keys(GROUPS)) {
  for (const button of byId(id).children) {
    button.onclick = () => {
      if (id === "tab") beforeSearch = null;
      change({ ...{ tab: NEW_LIST, only: { page: 1 } }[id], [id]: button.value }, id === "tab");
    };
  }
}
for (const button of byId("skip").children) button.onclick = () => byId(button.value).focus();
for (const id of ["previous", "next"]) byId(id).onclick = () => (stepping = stepping.then(() => stepTo(id)));
byId("latest").onclick = () => go(null);
byId("larger").onclick = () => parts.racks.zoom(1);
byId("smaller").onclick = () => parts.racks.zoom(-1);
byId("deselect").onclick = deselect;
addEventListener("keydown", ({ key, target }) => key === "Escape" && !(target === find && find.value) && deselect());

onhashchange = () => {
  parts.timeBar.pause();
  parts.timeBar.range = beforeSearch = null;
  arriving = true;
  readAddress();
  change({});
};
matchMedia("(prefers-color-scheme: dark)").onchange = () => {
  readTheme();
  if (shown.frame) showFrame();
  if (shown.series) parts.charts.show(shown.series);
};

readTheme();
readAddress();
showControls();
parts.racks = new RackMap((selection, byKey) => (selection && !byKey ? open(selection) : change({ selection })));
parts.timeBar = new TimeBar((at) => change({ at }));
parts.charts = new Charts((share) => parts.timeBar.seek(share));
start();
