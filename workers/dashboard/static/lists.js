// The tables of jobs, nodes, maintenance and teams.

import { patch } from "./patch.js";
import * as say from "./phrases.js";
import { byId, element, keyed, muted, number, timestamp } from "./text.js";
import { exactly, jobsLink, link, linkTo, links, sentence, userLink, view } from "./view.js";

const line = (...parts) => element("div", {}, ...parts);

/** Each column's heading, and what it shows of a row. `now` is the moment shown, in milliseconds. */
const COLUMNS = {
  jobs: {
    Job: ({ status }) => say.jobLink(status),
    State: ({ status, place }, now) => [
      line(say.jobState(status), place && `, no. ${number(place)}`),
      muted(status.ended_ms ? say.ago(status.ended_ms, now) : `submitted ${say.ago(status.submitted_ms, now)}`),
    ],
    Team: ({ status }) => link("team", status.team),
    User: ({ status }) => userLink(status.user),
    Size: ({ status }) => [line(say.size(status)), status.priority !== 0 && muted(`priority ${status.priority}`)],
    Reason: ({ why, racks }) => [why.length > 0 && line(sentence(why)), racks.length > 0 && line("on ", links("rack", racks, 4))],
    "Expected start": ({ status }, now, starts) => say.expectedStart(status, starts, now),
  },
  nodes: {
    Node: ({ node }) => link("node", node),
    Rack: ({ rack }) => link("rack", rack),
    "State and reason": ({ closures, state }, now) => (closures.length ? closures.map((each) => say.cause(each, now)) : state),
    Changed: ({ since_ms }, now) => since_ms !== null && say.ago(since_ms, now),
    Jobs: ({ jobs }) => links("job", jobs, 4),
  },
  teams: {
    Team: ({ status }) => link("team", status.team),
    "GPUs in use": ({ status }) => say.gpusInUse(status),
    Quota: ({ status }) => say.gpuLimit(status.quota_gpus),
    Cap: ({ status }) => say.gpuLimit(status.cap_gpus),
    "Recent use": ({ status }) => say.percent(status.recent_use),
    Share: ({ status }) => (status.share ? say.percent(status.share) : "none yet"),
    Jobs: (team) =>
      ["placed", "waiting"].map((stage) => line(jobsLink(exactly("team", team.status.team), stage, `${number(team[stage].total)} ${stage}`))),
  },
  maintenance: {
    Name: ({ name }) => name,
    Where: say.windowPlace,
    Starts: ({ starts_ms }, now) => say.when(starts_ms, now),
    Ends: say.windowEnd,
    "Jobs there now": ({ jobs }) => links("job", jobs, 4),
  },
};
const KEYS = {
  jobs: ({ status }) => `${status.job_id} ${status.job}`,
  nodes: ({ node }) => node,
  teams: ({ status }) => status.team,
  maintenance: ({ name }) => name,
};
const NOTHING = { jobs: "There is no job.", nodes: "Every node is in service.", teams: "There is no team." };

function table(name, caption, rows, ...context) {
  const columns = Object.entries(COLUMNS[name]);
  const cell = (row, [heading, show]) => {
    const content = [show(row, ...context)].flat(2).filter(Boolean);
    const made = element("td", {}, content.length > 0 && line(content));
    made.dataset.heading = heading; // a phone shows it beside the value
    return made;
  };
  const head = element("tr", {}, columns.map(([heading]) => element("th", { scope: "col" }, heading)));
  const body = rows.map((row) => keyed(KEYS[name](row), element("tr", {}, columns.map((column) => cell(row, column)))));
  const parts = [element("caption", {}, caption), element("thead", {}, head), element("tbody", {}, body)];
  return keyed(name, element("table", { id: name }, parts));
}

function pager({ first, rows, total, size }) {
  const page = first / size + 1;
  return [
    element("span", {}, `${number(first + 1)}–${number(first + rows.length)} of ${number(total)}`),
    // Keyed by their direction, so that they keep the focus from one page to the next.
    first > 0 && keyed("back", linkTo({ page: page - 1 }, "Previous page")),
    first + rows.length < total && keyed("on", linkTo({ page: page + 1 }, "Next page")),
  ];
}

function olderJobs(beforeMs) {
  const back = linkTo({ at: new Date(beforeMs).toISOString() }, "Go back to that time");
  const text = `Jobs that ended before ${timestamp(beforeMs)} are not in this list. `;
  return keyed("older", element("p", { className: "empty", id: "older" }, text, back, ", or ask keelrack sql."));
}

/** `found` is the server's answer for `found.tab` and the search `found.q`. */
export function showList(found, nowMs, starts) {
  const { tab, q, only, page, maintenance, forgotten_ms } = found;
  if (tab !== view.tab || !page) return;
  const captions = { jobs: "Jobs", nodes: q ? "Nodes" : "Nodes out of service", teams: "Teams" };
  const narrowed = q || only !== "all";
  const nothing = narrowed ? `No ${only === "all" ? "" : `${only} `}${tab}${q && ` match “${q}”`}.` : NOTHING[tab];
  const rows = page.total ? table(tab, captions[tab], page.rows, nowMs, starts) : element("p", { className: "empty" }, nothing);
  const windows = maintenance.length > 0 && table("maintenance", "Planned maintenance", maintenance, nowMs);
  const atTheEnd = page.first + page.rows.length === page.total && !["waiting", "placed"].includes(only);
  patch(byId("rows"), only === "maintenance" ? [windows, rows] : [rows, windows], forgotten_ms && atTheEnd && olderJobs(forgotten_ms));
  patch(byId("pager"), page.total > 0 && pager(page));
}

/** With a search, each tab says how much it finds. Without one, Nodes says how many are out of service. */
export function showCounts(frame, found) {
  const closed = Object.values(frame.closed).reduce((sum, nodes) => sum + Object.keys(nodes).length, 0);
  const counts = view.q ? (found?.q ? found.counts : {}) : { nodes: closed || undefined };
  for (const button of byId("tab").children) {
    const value = counts[button.value];
    patch(button.lastElementChild, value !== undefined && number(value));
  }
}
