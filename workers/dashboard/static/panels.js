// The text around the map: figures, legend, the front of the queue and the event feed.

import { MARKS, STATES, markSwatch, swatch } from "./paint.js";
import { patch } from "./patch.js";
import * as say from "./phrases.js";
import { byId, count, element, keyed, muted, number, timestamp } from "./text.js";
import { jobsLink, joined, link, linkTo, sentence } from "./view.js";

const empty = (text) => element("li", { className: "empty" }, text);

export function showTotals({ totals, marked, windows }) {
  const { nodes, gpus, gpus_used } = totals;
  const all = Object.values(nodes).reduce((sum, n) => sum + n, 0);
  const figure = (name, value, note, className = "") =>
    keyed(name, element("div", { className }, element("dt", {}, name), element("dd", {}, value, note && element("small", {}, note))));
  const nodesLink = (only, value) => linkTo({ tab: "nodes", q: "", only, page: 1 }, number(value));
  patch(
    byId("figures"),
    figure("GPUs in use", `${Math.round((100 * gpus_used) / Math.max(1, gpus))}%`, `${number(gpus_used)} of ${number(gpus)}`),
    figure("Placed jobs", jobsLink("", "placed", number(totals.placed_jobs))),
    figure("Waiting jobs", jobsLink("", "waiting", number(totals.waiting_jobs))),
    figure("Free racks", number(totals.free_racks), `of ${number(totals.racks)}`),
    figure("Nodes down", nodesLink("down", nodes.down ?? 0), `of ${number(all)}`, nodes.down ? "trouble" : ""),
    windows > 0 && figure("Maintenance", nodesLink("maintenance", windows), windows === 1 ? "window" : "windows"),
  );
  const item = (picture, name, value) => element("li", {}, picture, `${name} `, element("b", {}, number(value)));
  patch(
    byId("legend"),
    STATES.map((state) => item(swatch(state), state, nodes[state] ?? 0)),
    Object.entries(MARKS).map(([mark, name]) => marked[mark].size > 0 && item(markSwatch(mark), name, marked[mark].size)),
  );
}

export function showQueue({ queue, totals, time_ms }, starts) {
  const total = totals.waiting_jobs;
  patch(byId("queue-count"), total > 0 && keyed("all", jobsLink("", "waiting", `List ${count(total, "waiting job")}`)));
  const item = ({ status: job, why }) => {
    const about = joined([say.size(job), job.priority && `priority ${job.priority}`, link("team", job.team)], " · ");
    const head = element("div", {}, say.jobLink(job), muted(about));
    const start = element("p", {}, "Expected start: ", say.expectedStart(job, starts, time_ms));
    return keyed(job.job, element("li", {}, head, element("p", {}, sentence(why)), start));
  };
  patch(byId("queue"), queue.length ? queue.map(item) : empty("No job is waiting."));
}

export function showFeed({ entries }, seq, selection) {
  patch(byId("feed-title"), selection && selection.kind !== "team" ? `Story of this ${selection.kind}` : "Events");
  const item = (entry) => {
    const labels = [timestamp(Date.parse(entry.time)), `record ${entry.seq}`];
    const when = linkTo({ at: String(entry.seq) }, labels.map((label) => element("span", {}, label, " ")));
    const decision = (...parts) => element("p", { className: "decision" }, parts);
    const row = element(
      "li",
      { className: entry.incident ? "incident" : "", ariaCurrent: entry.seq === seq ? "true" : null },
      when,
      element("p", {}, sentence(entry.text)),
      entry.decisions.map(([type, text]) => decision(element("span", { className: "tag" }, type.replace("job_", "")), sentence(text))),
      entry.more > 0 && decision(`and ${number(entry.more)} more`),
    );
    return keyed(entry.seq, row);
  };
  patch(byId("feed"), entries.length ? entries.map(item) : empty("Nothing up to this moment."));
}
