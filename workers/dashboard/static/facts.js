// The facts of the selected job, node, rack or team.

import { STATES } from "./paint.js";
import { patch } from "./patch.js";
import * as say from "./phrases.js";
import { byId, count, element, keyed, number, timestamp } from "./text.js";
import { exactly, jobsLink, joined, link, links, sentence, userLink } from "./view.js";

const line = (...parts) => element("div", {}, ...parts);

/** `facts` is null where there is no such thing. `starts` and `advice` are null until they arrive. */
export function showSelection(selection, facts, frame, starts, advice) {
  byId("selection").hidden = !selection;
  if (!selection) return;
  patch(byId("selection-kind"), selection.kind);
  patch(byId("selection-title"), selection.name);
  const describe = { job: jobFacts, node: nodeFacts, rack: rackFacts, team: teamFacts }[selection.kind];
  const missing = facts === null ? `There is no such ${selection.kind} at this moment.` : "Loading…";
  const rows = Object.entries(facts ? describe(facts, frame, starts, advice) : { State: missing })
    .map(([name, parts]) => [name, [parts].flat(2).filter(Boolean)])
    .filter(([, parts]) => parts.length);
  patch(byId("facts"), rows.map(([name, parts]) => [keyed(name, element("dt", {}, name)), keyed(name, element("dd", {}, parts))]));
}

function jobFacts({ status: job, why, racks }, { time_ms }, starts, advice) {
  const waiting = job.state === "waiting";
  return {
    State: [job.outcome && "ended: ", say.jobState(job), job.exit_code !== null && `, exit code ${job.exit_code}`],
    [waiting ? "Why" : "Latest cause"]: sentence(why),
    "Expected start": say.expectedStart(job, starts, time_ms),
    Id: job.job_id > 0 && `${job.job_id}`,
    Group: job.group && jobsLink(job.group, "all", job.group),
    Request: joined([say.size(job), `priority ${job.priority}`, job.preemptible && "preemptible"], ", "),
    Team: link("team", job.team),
    User: userLink(job.user),
    Submitted: say.when(job.submitted_ms, time_ms),
    Ended: job.ended_ms && timestamp(job.ended_ms),
    Racks: links("rack", racks),
    ...(waiting && advice && adviceFacts(advice)),
  };
}

const adviceFacts = ({ ahead, remedy, racks, nearest }) => ({
  "Ahead of it": ahead !== null && count(ahead, "job"),
  Remedy: sentence(remedy),
  "Ruled out": Object.entries(racks).map(([why, n]) => `${count(n, "rack")}: ${why}`).join("; "),
  Nearest: nearest.map((near) => line(link("rack", near.rack), ` has ${near.free} free of the ${count(near.needed, "node")} needed`)),
});

const windows = (maintenance, now) =>
  maintenance.map((each) => line(`${each.name} on `, say.windowPlace(each), ": starts ", say.when(each.starts_ms, now), ", ends ", say.windowEnd(each, now)));

function nodeFacts({ nodes: [node], maintenance }, { time_ms }) {
  return {
    State: `${node.state}, ${node.gpus_used} of ${node.gpus} GPUs in use`,
    "Out of service": node.closures.map((each) => say.cause(each, time_ms)),
    Changed: node.since_ms !== null && say.when(node.since_ms, time_ms),
    Maintenance: windows(maintenance, time_ms),
    Rack: link("rack", node.rack),
    Jobs: links("job", node.jobs),
  };
}

function rackFacts({ nodes, maintenance }, frame) {
  const labels = frame.racks.find((each) => each.rack === nodes[0].rack)?.labels ?? {};
  const names = (some) => links("node", some.map((each) => each.node));
  const byCause = Map.groupBy(nodes.flatMap((node) => node.closures.map((cause) => ({ ...node, cause }))), (each) => JSON.stringify(each.cause));
  const byState = Map.groupBy(nodes, (node) => node.state);
  return {
    Size: `${count(nodes.length, "node")}, each with ${count(nodes[0].gpus, "GPU")}`,
    "Out of service": [...byCause.values()].map((some) => [say.cause(some[0].cause, frame.time_ms), some.length < nodes.length && line(names(some))]),
    Maintenance: windows(maintenance, frame.time_ms),
    Labels: Object.entries(labels).map(([key, value]) => `${key}=${value}`).join(", "),
    Jobs: links("job", [...new Set(nodes.flatMap((node) => node.jobs))]),
    ...Object.fromEntries(STATES.filter((state) => byState.has(state)).map((state) => [`${byState.get(state).length} ${state}`, names(byState.get(state))])),
  };
}

function teamFacts(team) {
  const { status } = team;
  const jobs = (stage) => {
    const { total, names } = team[stage];
    return total ? [links("job", names), " · ", jobsLink(exactly("team", status.team), stage, `list all ${number(total)}`)] : "none";
  };
  return {
    "GPUs in use": say.gpusInUse(status),
    Quota: say.gpuLimit(status.quota_gpus),
    Cap: say.gpuLimit(status.cap_gpus),
    "Recent use": `${say.percent(status.recent_use)} of all recent GPU time`,
    Share: status.share ? `${say.percent(status.share)} is its due` : "none yet",
    Members: status.members ? joined(status.members.map(userLink), ", ") : "anyone",
    "Highest priority": status.max_priority !== null && `${status.max_priority}`,
    "Placed jobs": jobs("placed"),
    "Waiting jobs": jobs("waiting"),
  };
}
