// Fetches what the view needs, and shows each part as it arrives. If the server has nothing better, as
// while it restarts, the last picture stays and is marked as stale.

import { NotReady, Refusal, coalesced, get, getFrame } from "./data.js";
import { showSelection } from "./facts.js";
import { showFreshness } from "./freshness.js";
import { showCounts, showList } from "./lists.js";
import { showFeed, showQueue, showTotals } from "./panels.js";
import { byId, number, timestamp } from "./text.js";
import { setView, view } from "./view.js";

const POLL_MS = 1000;
const SIDE_REST_MS = 120; // nobody reads faster, and the map gets the server meanwhile
const SETTLE_MS = 300; // a forecast is worth making only for a moment at which the reader stops

/** The server's latest answers. `span` has the first and last record; `found` is a tab's list. */
export const shown = { span: null, frame: null, series: null, found: null };
/** main.js puts the map, the charts and the time bar here, and listens in `onFound` and `onText`. */
export const parts = {};

let spanAskedAt; // by performance.now()
let currentAt; // the same, for the span that the frame is as new as
let note = null;
let problem = null;
/** Each of these holds an answer, and what it was `about`. */
let [facts, starts, advice] = [{}, {}, {}];

const about = (...things) => JSON.stringify(things);
const answer = (kept, ...things) => (kept.about === about(...things) ? kept.answer : undefined);

function failed(error) {
  if (error instanceof Refusal) {
    // Only an address that was typed or pasted can be refused.
    problem = { lasting: true, text: `The address is wrong: ${error.message}` };
    if (view.at !== null) {
      setView({ at: null });
      loadFrame();
    }
  } else {
    const silent = `The server does not answer (${error.message}). Trying again.`;
    problem = { text: error instanceof NotReady ? error.message : silent };
  }
  showBanner();
}

function showBanner() {
  const paused = shown.frame?.paused && "The policy is paused: facts are recorded, and no command is issued.";
  const text = problem?.text || note || paused || "";
  if (byId("banner").textContent !== text) byId("banner").textContent = text;
}

/** Call this when the view has changed. */
export function load() {
  if (problem?.lasting) problem = null;
  if (shown.frame) showText();
  loadFrame();
}

const loadFrame = coalesced(async () => {
  const [{ at }, { span }, askedAt] = [view, shown, spanAskedAt];
  if (!span?.ready) return;
  shown.frame = { ...(await getFrame(at)), at, span };
  currentAt = askedAt;
  showFrame();
  if (parts.timeBar.show(span, shown.frame)) loadSeries();
  parts.charts.point(shown.frame.time_ms);
  loadSide();
  loadList();
  loadForecast();
}, failed);

const loadSide = coalesced(async () => {
  const [{ at, seq }, { selection, filter }] = [shown.frame, view];
  const asked = [selection && get("facts", { at, ...selection }), get("feed", { at: seq, filter, ...selection })];
  const [told, feed] = await Promise.all(asked);
  if (told?.status?.job_id && !selection.id && view.selection === selection) {
    // A job that was opened by its name stays that run, in the story and in the address.
    setView({ selection: { ...selection, id: told.status.job_id } });
    return loadSide();
  }
  facts = { about: about(selection), answer: told };
  showText();
  showFeed(feed, seq, selection);
  for (const id of ["previous", "next"]) byId(id).ariaDisabled = feed[id] === null;
  if (told?.status?.state === "waiting") loadForecast();
}, failed, SIDE_REST_MS);

const loadList = coalesced(async () => {
  const { tab, q, only, page } = view;
  if (tab === "racks" && !q) return;
  shown.found = { ...(await get("list", { at: shown.frame.at, tab, q, only, page })), tab, q, only };
  if (q === view.q) parts.onFound(shown.found);
  showText();
}, failed, SIDE_REST_MS);

const loadForecast = coalesced(async () => {
  const { at } = view;
  await new Promise((wake) => setTimeout(wake, SETTLE_MS));
  if (at !== view.at || at !== shown.frame.at || !shown.frame.totals.waiting_jobs) return;
  starts = { about: about(at), answer: await get("starts", { at }) };
  showText();
  const { selection } = view;
  if (answer(facts, selection)?.status?.state !== "waiting") return;
  advice = { about: about(at, selection), answer: await get("advice", { at, name: selection.name }) };
  showText();
}, failed);

const loadSeries = coalesced(async () => {
  if (!parts.timeBar.range) return;
  shown.series = await get("series", parts.timeBar.range);
  parts.charts.show(shown.series);
}, failed);

export function showFrame() {
  const { frame } = shown;
  document.body.classList.remove("blank");
  parts.racks.show(frame, view.selection, view.colouring === "job");
  showTotals(frame);
  showText();
  showBanner();
  showAge();
  byId("clock").textContent = frame.time_ms || frame.seq ? `${timestamp(frame.time_ms)} UTC` : "";
  byId("record").textContent = `record ${number(frame.seq)} of ${number(Math.max(frame.seq, frame.span.last_seq))}`;
}

function showText() {
  const { frame, found } = shown;
  const [{ selection }, forecast] = [view, answer(starts, frame.at)];
  showQueue(frame, forecast);
  showCounts(frame, found);
  if (found) showList(found, frame.time_ms, forecast);
  showSelection(selection, answer(facts, selection), frame, forecast, answer(advice, frame.at, selection));
  parts.onText();
}

/** The age is that of the frame on the screen, so a server that is slow to give frames makes it grow too. */
function showAge() {
  const { frame, span } = shown;
  if (frame) showFreshness(frame.span, performance.now() - currentAt, frame, frame.at === null);
  else if (span) showFreshness(span, 0, null, true);
}

async function poll() {
  try {
    const [before, askedAt] = [shown.span, performance.now()];
    const span = await get("span");
    [shown.span, spanAskedAt, note] = [span, askedAt, span.note];
    document.title = `${span.title} · Keelrack`;
    byId("source").textContent = span.title;
    byId("latest").textContent = span.live ? "Now" : "End";
    const recovered = problem && !problem.lasting;
    if (recovered) problem = null;
    const following = view.at === null && span.last_ms !== before?.last_ms;
    if (recovered || following || span.last_seq !== before?.last_seq || !before.ready) loadFrame();
    showBanner();
  } catch (error) {
    failed(error);
  }
  // A hidden tab gets no animation frames, so it stops asking and the server can rest.
  setTimeout(() => requestAnimationFrame(poll), POLL_MS);
}

export function start() {
  poll();
  setInterval(showAge, POLL_MS);
}
