// What the page is looking at. The address's fragment holds all of it, so that a link shows a colleague
// the same thing and the browser's Back button works.

import { byId, element, muted, number } from "./text.js";

const KINDS = ["job", "node", "rack", "team"];
/** Each group of buttons, by its id, with its choice where the address gives none. */
export const GROUPS = { tab: "racks", only: "all", colouring: "job", filter: "all", window: "all" };
const DEFAULTS = { ...GROUPS, q: "", page: 1 };
const MOST_LINKS = 40;

/** `at` is a record's number or a time, or null to follow the latest record. `q` is what Find holds. */
export const view = {};

export function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const whole = (name) => (/^[1-9]\d{0,14}$/.test(given.get(name)) ? Number(given.get(name)) : undefined);
  const kind = KINDS.find((each) => given.get(each));
  const selection = kind ? { kind, name: given.get(kind), id: whole("id") } : null;
  const q = (given.get("q") ?? "").slice(0, byId("find").maxLength);
  Object.assign(view, DEFAULTS, { at: given.get("at"), selection, q, page: whole("page") ?? 1 });
  for (const id of Object.keys(GROUPS)) {
    if ([...byId(id).children].some((button) => button.value === given.get(id))) view[id] = given.get(id);
  }
}

function addressOf({ at, selection, ...rest }) {
  const pairs = Object.keys(DEFAULTS).filter((id) => rest[id] !== DEFAULTS[id]).map((id) => [id, rest[id]]);
  if (selection?.id) pairs.unshift(["id", selection.id]);
  if (selection) pairs.unshift([selection.kind, selection.name]);
  if (at !== null) pairs.unshift(["at", at]);
  return `#${new URLSearchParams(pairs)}`;
}

// Browsers limit how often the address may change, so it waits for the slider to rest.
let timer;

/** With `step`, Back returns to the view before. */
export function setView(fields, step) {
  clearTimeout(timer);
  const before = addressOf(view);
  Object.assign(view, fields);
  if (step && addressOf(view) !== before) {
    history.replaceState(null, "", before);
    history.pushState(null, "", addressOf(view));
  } else {
    // If the reader has meanwhile gone Back or typed an address, theirs counts.
    const { hash } = location;
    timer = setTimeout(() => location.hash === hash && history.replaceState(null, "", addressOf(view)), 300);
  }
}

/** A link that changes these fields of the view. main.js hears the click. */
export function linkTo(fields, ...label) {
  const anchor = element("a", { href: addressOf({ ...view, ...fields }) }, ...label);
  anchor.dataset.change = JSON.stringify(fields);
  return anchor;
}

export const link = (kind, name, label = name, id = undefined) => linkTo({ selection: { kind, name, id: id || undefined } }, label);
export const jobsLink = (q, only, label) => linkTo({ tab: "jobs", q, only, page: 1 }, label);
/** The search for exactly this team or user. */
export const exactly = (field, name) => `${field}:${/[\s"]/.test(name) ? `"${name.replaceAll('"', '""')}"` : name}`;
export const userLink = (user) => user && jobsLink(exactly("user", user), "all", user);

export const joined = (parts, between) => parts.filter(Boolean).flatMap((part, at) => (at ? [between, part] : [part]));

export function links(kind, names, most = MOST_LINKS) {
  const rest = names.length - most;
  return [...joined(names.slice(0, most).map((name) => link(kind, name)), ", "), rest > 0 && muted(` and ${number(rest)} more`)];
}

/** A sentence from the server, whose parts are words or [kind, name, label, id]. */
export const sentence = (parts) => parts.map((part) => (typeof part === "string" ? part : link(...part)));
