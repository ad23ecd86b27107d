// What the page is looking at, and how the controls change it. The address's fragment holds all of
// it, so that a link shows a colleague the same thing.

import { Charts } from "./charts.js";
import { Refusal, coalesced, get, getFrame } from "./data.js";
import { readTheme } from "./paint.js";
import { showFeed, showQueue, showSelection, showTotals } from "./panels.js";
import { RackMap } from "./rackmap.js";
import { byId, number, timestamp } from "./text.js";

const KINDS = ["job", "node", "rack"];
/** Each group of buttons, by its id, with its choice where the address gives none. */
const DEFAULTS = { colouring: "job", filter: "all", window: "all" };
const POLL_MS = 1000;
const SIDE_REST_MS = 120; // nobody reads faster, and the map gets the server meanwhile
const PLAY = { everyMs: 80, steps: 500 };
const slider = byId("slider");

/** `at` is a record's number or a time, or null to follow the latest record. */
let view;
let span; // the first and last record that the server has
let range; // the times at the two ends of the slider
let frame;
let feed;
let series;
let playing = null;
let problem = null;

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const kind = KINDS.find((each) => given.get(each));
  view = { ...DEFAULTS, at: given.get("at"), selection: kind ? { kind, name: given.get(kind) } : null };
  for (const id of Object.keys(DEFAULTS)) {
    if ([...byId(id).children].some((button) => button.value === given.get(id))) view[id] = given.get(id);
  }
  range = null;
}

// Browsers limit how often the address may change, so it waits for the slider to rest.
let addressTimer;
function writeAddress() {
  const pairs = Object.keys(DEFAULTS).filter((id) => view[id] !== DEFAULTS[id]).map((id) => [id, view[id]]);
  if (view.selection) pairs.unshift([view.selection.kind, view.selection.name]);
  if (view.at !== null) pairs.unshift(["at", view.at]);
  clearTimeout(addressTimer);
  addressTimer = setTimeout(() => history.replaceState(null, "", `#${new URLSearchParams(pairs)}`), 300);
}

function change(fields) {
  Object.assign(view, fields);
  problem = null;
  writeAddress();
  loadFrame();
}

function failed(error) {
  const refused = error instanceof Refusal;
  problem = { refused, text: refused ? error.message : `The server does not answer (${error.message}). Trying again.` };
  showBanner();
  if (!refused) return;
  // Back to the last moment that could be shown, so that the other controls go on working.
  view.at = frame ? String(frame.seq) : null;
  if (!frame) loadFrame();
}

function showBanner() {
  const paused = frame?.paused && "The policy is paused: facts are recorded, and no command is issued.";
  const text = problem?.text || span?.note || paused || "";
  Object.assign(byId("banner"), { textContent: text, hidden: !text });
}

const loadFrame = coalesced(async () => {
  const { at } = view;
  if (!span) return;
  frame = { ...(await getFrame(at)), at };
  showFrame();
  loadSide();
  if (moveRange()) loadSeries();
  showSlider();
}, failed);

const loadSide = coalesced(async () => {
  const [asked, { selection, filter }] = [frame, view];
  const job = selection?.kind === "job" && get("job", { at: asked.at, name: selection.name });
  const entries = get("feed", { at: asked.seq, filter, ...selection });
  const [explanation, told] = await Promise.all([job, entries]);
  feed = told;
  showSelection(selection, asked, explanation);
  showFeed(feed, asked.seq, selection);
  byId("previous").disabled = feed.previous === null;
  byId("next").disabled = feed.next === null;
}, failed, SIDE_REST_MS);

const loadSeries = coalesced(async () => {
  series = await get("series", range);
  charts.show(series);
}, failed);

function showFrame() {
  racks.show(frame, view.selection, view.colouring === "job");
  showTotals(frame.totals);
  showQueue(frame);
  showBanner();
  byId("clock").textContent = frame.time_ms || frame.seq ? `${timestamp(frame.time_ms)} UTC` : "";
  byId("record").textContent = `record ${number(frame.seq)} of ${number(Math.max(frame.seq, span.last_seq))}`;
  byId("latest").setAttribute("aria-pressed", view.at === null);
  for (const id of Object.keys(DEFAULTS)) {
    for (const button of byId(id).children) button.setAttribute("aria-pressed", button.value === view[id]);
  }
}

/** Keep the moment shown within the slider's range, and say whether the range had to move. */
function moveRange() {
  const whole = span.last_ms - span.first_ms;
  const width = view.window === "all" ? whole : Math.min(whole, view.window * 1000);
  const inside = range && frame.time_ms >= range.from && frame.time_ms <= range.to;
  if (inside && range.to - range.from === width && range.seq === span.last_seq) return false;
  const wanted = inside && view.at !== null && range.to - range.from === width ? range.from : frame.time_ms - width / 2;
  const from = Math.round(Math.max(span.first_ms, Math.min(span.last_ms - width, wanted)));
  range = { from, to: from + width, seq: span.last_seq };
  return true;
}

/** Events that all have one time, as in a file that gives none, are scrubbed by number instead. */
const timeless = () => range.from === range.to;

let dragging = false;
function showSlider() {
  const share = timeless()
    ? (frame.seq - span.first_seq) / Math.max(1, span.last_seq - span.first_seq)
    : (frame.time_ms - range.from) / (range.to - range.from);
  // An answer that is already out of date must not pull the thumb back.
  if (!dragging && frame.at === view.at) slider.value = share * slider.max;
  slider.setAttribute("aria-valuetext", byId("clock").textContent);
  charts.point(frame.time_ms);
}

const timeAt = (ms) => new Date(Math.round(ms)).toISOString();

function seek(share) {
  if (!range) return;
  play(false);
  const seq = Math.round(span.first_seq + share * (span.last_seq - span.first_seq));
  const time = range.from + share * (range.to - range.from);
  const at = timeless() ? String(seq) : timeAt(time);
  change({ at: share === 1 && range.to === span.last_ms ? null : at });
}

function go(at) {
  play(false);
  change({ at: at === null ? null : String(at) });
}

function play(on) {
  clearInterval(playing);
  playing = null;
  byId("play").setAttribute("aria-pressed", on);
  if (!on) return;
  const [first, last, now, width] = timeless()
    ? [span.first_seq, span.last_seq, frame.seq, span.last_seq - span.first_seq]
    : [range.from, span.last_ms, frame.time_ms, range.to - range.from];
  let position = now < last ? now : first;
  playing = setInterval(() => {
    position += width / PLAY.steps;
    if (position >= last) go(null);
    else change({ at: timeless() ? String(Math.round(position)) : timeAt(position) });
  }, PLAY.everyMs);
}

const select = (selection) => change({ selection });

/** Racks and nodes are known here. Any other name is taken for a job's, which may have ended. */
function find(name) {
  if (!name || !frame) return select(null);
  const isNode = frame.racks.some((rack) => rack.nodes.includes(name));
  select({ name, kind: frame.racks.some((rack) => rack.rack === name) ? "rack" : isNode ? "node" : "job" });
}

async function poll() {
  try {
    const before = span;
    span = await get("span");
    document.title = `${span.title} · Keelrack`;
    byId("source").textContent = span.title;
    byId("latest").textContent = span.live ? "Live" : "End";
    const recovered = problem && !problem.refused;
    if (recovered) problem = null;
    const following = view.at === null && span.last_ms !== before?.last_ms;
    if (recovered || following || span.last_seq !== before?.last_seq) loadFrame();
    showBanner();
  } catch (error) {
    failed(error);
  }
  // A hidden tab gets no animation frames, so it stops asking and the server can rest.
  setTimeout(() => requestAnimationFrame(poll), POLL_MS);
}

readTheme();
readAddress();
const racks = new RackMap(select);
const charts = new Charts(seek);

slider.oninput = () => seek(slider.value / slider.max);
slider.addEventListener("pointerdown", () => (dragging = true));
for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => (dragging = false));
byId("previous").onclick = () => go(feed.previous);
byId("next").onclick = () => go(feed.next);
byId("play").onclick = () => play(playing === null && Boolean(range));
byId("latest").onclick = () => go(null);
byId("larger").onclick = () => racks.zoom(1);
byId("smaller").onclick = () => racks.zoom(-1);
byId("deselect").onclick = () => select(null);
for (const id of Object.keys(DEFAULTS)) {
  for (const button of byId(id).children) button.onclick = () => change({ [id]: button.value });
}
for (const [id, act] of [["find", find], ["goto", (text) => text.trim() && go(text)]]) {
  byId(`${id}-form`).onsubmit = (event) => {
    event.preventDefault();
    act(byId(id).value);
    byId(id).value = "";
  };
}
document.querySelector("aside").onclick = ({ target }) => {
  const { seq, kind, name } = target.closest(".link")?.dataset ?? {};
  if (seq) go(seq);
  if (kind) select({ kind, name });
};
addEventListener("keydown", ({ key }) => key === "Escape" && select(null));
onhashchange = () => {
  readAddress();
  change({});
};
matchMedia("(prefers-color-scheme: dark)").onchange = () => {
  readTheme();
  if (frame) showFrame();
  if (series) charts.show(series);
};
poll();
