// How jobs, nodes, teams and maintenance are put into words, alike in the lists and in the selection.

import { count, duration, element, muted, number, timestamp } from "./text.js";
import { joined, link } from "./view.js";

export const size = (job) => (job.gpus ? count(job.gpus, "GPU") : count(job.nodes, "node"));
export const jobLink = (job) => link("job", job.job, job.job, job.job_id);
export const jobState = (job) => (job.outcome ?? job.state).replace("_", " ");
export const ago = (ms, nowMs) => `${duration(nowMs - ms)} ago`;
export const percent = (share) => `${(100 * share).toFixed(share && share < 0.1 ? 1 : 0)}%`;
export const gpuLimit = (gpus) => (gpus === null ? "none" : count(gpus, "GPU"));

/** "in 3.0 h", and then the date and time. */
export function when(ms, nowMs) {
  const relative = ms > nowMs ? `in ${duration(ms - nowMs)}` : ago(ms, nowMs);
  return [`${relative} `, element("time", { className: "muted" }, `(${timestamp(ms).slice(0, 16)})`)];
}

/** `starts` is the forecast for the moment shown, or null while it is being made. */
export function expectedStart(job, starts, nowMs) {
  if (job.state !== "waiting") return "";
  if (!starts || job.job_id > starts.seq) return "being worked out";
  const [ms, estimated] = starts.times[job.job_id] ?? [];
  if (ms === undefined) return "unknown";
  if (ms <= nowMs) return "any moment";
  const [relative, date] = when(ms, nowMs);
  return [estimated ? relative.replace("in ", "in about ") : relative, date];
}

export function cause({ condition, reason, until_ms: untilMs }, nowMs) {
  const until = untilMs !== null && [condition === "draining" ? "deadline " : "ends ", when(untilMs, nowMs)];
  const tag = element("span", { className: `tag ${condition}` }, condition);
  return element("div", {}, tag, " ", joined([reason || muted("no reason given"), until], "; "));
}

export function windowPlace({ node, rack, nodes }) {
  return node ? [link("node", node)] : [link("rack", rack), muted(` (${count(nodes, "node")})`)];
}

export const windowEnd = ({ ends_ms }, nowMs) => (ends_ms === null ? "when it is cancelled" : when(ends_ms, nowMs));

export function gpusInUse({ gpus_used, quota_gpus }) {
  if (!quota_gpus) return [number(gpus_used)];
  const meter = element("meter", { max: quota_gpus, value: gpus_used, ariaHidden: "true" });
  return [meter, `${number(gpus_used)} (${percent(gpus_used / quota_gpus)} of quota)`];
}
