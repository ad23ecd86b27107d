// The parts of the page that are text: figures, legend, queue, event feed and the selection's facts.

import { STATES, swatch } from "./paint.js";
import { byId, count, duration, element, number, timestamp } from "./text.js";

const MOST_LINKS = 40;

/** Replace a list's items only if its data changed, so that a refresh loses no focus or marked text. */
const shown = new Map();
function fill(id, data, build) {
  const key = JSON.stringify(data);
  if (shown.get(id) !== key) byId(id).replaceChildren(...build());
  shown.set(id, key);
}

const muted = (text) => element("span", { className: "muted" }, text);
const tag = (text) => element("span", { className: "tag" }, text);
const empty = (text) => element("li", { className: "empty" }, text);

/** A name that selects its job, node or rack. main.js hears the click. */
function link(kind, name) {
  const button = element("button", { className: "link" }, name);
  Object.assign(button.dataset, { kind, name });
  return button;
}

function links(kind, names) {
  const rest = names.length - MOST_LINKS;
  return [...names.slice(0, MOST_LINKS).map((name) => link(kind, name)), rest > 0 && muted(`and ${number(rest)} more`)];
}

const size = (job) => (job.gpus ? count(job.gpus, "GPU") : count(job.nodes, "node"));

export function showTotals(totals) {
  const { nodes, gpus, gpus_used } = totals;
  const all = Object.values(nodes).reduce((sum, n) => sum + n, 0);
  const figure = (name, value, note, className = "") =>
    element("div", { className }, element("dt", {}, name), element("dd", {}, value, note && element("small", {}, note)));
  fill("figures", totals, () => [
    figure("GPUs in use", `${Math.round((100 * gpus_used) / Math.max(1, gpus))}%`, `${number(gpus_used)} of ${number(gpus)}`),
    figure("Placed jobs", number(totals.placed_jobs)),
    figure("Waiting jobs", number(totals.waiting_jobs)),
    figure("Free racks", number(totals.free_racks), `of ${number(totals.racks)}`),
    figure("Nodes down", number(nodes.down ?? 0), `of ${number(all)}`, nodes.down ? "trouble" : ""),
  ]);
  byId("legend").replaceChildren(
    ...STATES.map((state) => element("li", {}, swatch(state), `${state} `, element("b", {}, number(nodes[state] ?? 0)))),
  );
}

export function showQueue({ queue, totals, time_ms }) {
  byId("queue-count").textContent = totals.waiting_jobs ? `${number(totals.waiting_jobs)} waiting` : "";
  const waits = queue.map((job) => duration(time_ms - job.submitted_ms));
  const rest = totals.waiting_jobs - queue.length;
  const item = (job, index) => {
    const about = [size(job), job.priority && `priority ${job.priority}`, waits[index]];
    const head = element("div", {}, link("job", job.job), muted(about.filter(Boolean).join(" · ")));
    return element("li", {}, head, element("p", {}, job.reason));
  };
  fill("queue", [queue, waits, rest], () => {
    if (!queue.length) return [empty("No job is waiting.")];
    return [...queue.map(item), ...(rest > 0 ? [empty(`and ${number(rest)} more`)] : [])];
  });
}

export function showFeed({ entries }, seq, selection) {
  byId("feed-title").textContent = selection ? `Story of this ${selection.kind}` : "Events";
  const item = (entry) => {
    const when = element("button", { className: "link", title: "Go to this record" });
    when.append(element("span", {}, timestamp(Date.parse(entry.time))), element("span", {}, `record ${entry.seq}`));
    when.dataset.seq = entry.seq;
    const decisions = entry.decisions.map(({ type, text }) =>
      element("p", { className: "decision" }, tag(type.replace("job_", "")), text),
    );
    const row = element("li", { className: entry.incident ? "incident" : "" }, when, element("p", {}, entry.text), ...decisions);
    if (entry.more) row.append(element("p", { className: "decision" }, `and ${number(entry.more)} more`));
    if (entry.seq === seq) row.setAttribute("aria-current", "true");
    return row;
  };
  fill("feed", [entries, seq], () => (entries.length ? entries.map(item) : [empty("Nothing up to this moment.")]));
}

export function showSelection(selection, frame, explanation) {
  byId("selection").hidden = !selection;
  if (!selection) return;
  byId("selection-kind").textContent = selection.kind;
  byId("selection-title").textContent = selection.name;
  fill("facts", [selection, frame.seq, explanation], () => {
    const facts = { job: jobFacts, node: nodeFacts, rack: rackFacts }[selection.kind](selection.name, frame, explanation);
    return Object.entries(facts ?? { State: [`There is no such ${selection.kind} at this moment.`] })
      .filter(([, parts]) => parts.some(Boolean))
      .flatMap(([name, parts]) => [element("dt", {}, name), element("dd", {}, ...parts)]);
  });
}

function jobFacts(name, frame, explanation) {
  if (!explanation) return null;
  const { job } = explanation;
  const request = [size(job), `team ${job.team}`, `priority ${job.priority}`, job.preemptible && "preemptible"];
  return {
    State: [job.outcome ? `${job.state}: ${job.outcome}` : job.state],
    [job.state === "waiting" ? "Why" : "Latest cause"]: [job.reason],
    Request: [request.filter(Boolean).join(", ")],
    Submitted: [timestamp(job.submitted_ms)],
    Racks: links("rack", [...new Set(job.slices.map((slice) => slice.rack))]),
    "Ruled out": [Object.entries(explanation.racks).map(([why, n]) => `${count(n, "rack")}: ${why}`).join("; ")],
    Nearest: explanation.nearest.map((near) => element("div", {}, `${near.free} of ${near.needed} free in `, link("rack", near.rack))),
    Remedy: [explanation.remedy],
    "Starts by": [explanation.expected_start_ms && timestamp(explanation.expected_start_ms)],
  };
}

function nodeFacts(name, frame) {
  const rack = frame.racks.find((each) => each.nodes.includes(name));
  if (!rack) return null;
  const at = rack.first + rack.nodes.indexOf(name);
  return {
    State: [`${frame.states[at]}, ${frame.gpus[at]} of ${rack.gpus_per_node} GPUs in use`],
    Faults: [frame.faults.get(name)?.join(", ")],
    Rack: [link("rack", rack.rack)],
    Jobs: links("job", frame.jobs[at]),
  };
}

function rackFacts(name, frame) {
  const rack = frame.racks.find((each) => each.rack === name);
  if (!rack) return null;
  const inState = (state) => rack.nodes.filter((_, index) => frame.states[rack.first + index] === state);
  const counts = STATES.filter((state) => inState(state).length).map((state) => `${inState(state).length} ${state}`);
  return {
    Nodes: [`${rack.nodes.length} of ${count(rack.gpus_per_node, "GPU")}: ${counts.join(", ")}`],
    Down: links("node", inState("down")),
    Labels: [Object.entries(rack.labels).map(([key, value]) => `${key}=${value}`).join(", ")],
    Jobs: links("job", [...new Set(frame.jobs.slice(rack.first, rack.first + rack.nodes.length).flat())]),
  };
}
