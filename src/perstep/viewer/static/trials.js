// The trials of a group: side by side, and as a tree of their common beginnings.

import { counted, h, joined } from "./dom.js";
import { resultMark, returnOf, shadeChip, stageOf, tint, titleOf } from "./marks.js";
import { blameView, gist, messageView } from "./messages.js";
import { leadsTo } from "./route.js";
import { stepView } from "./transcript.js";

function trialLink(trial, key) {
  const attributes = leadsTo({ episode: trial.key, step: null, tab: null });
  const status = trial.status !== "done" && trial.status;
  return h(
    "a.trial",
    { ...attributes, "aria-current": trial.key === key && "true" },
    resultMark(trial),
    h("span.title", {}, titleOf(trial)),
    h("span.muted", {}, joined(returnOf(trial), status, stageOf(trial))),
  );
}

/** A column for each trial and a row for each step. */
export function sideBySide(trials, key) {
  const length = Math.max(...trials.map((trial) => trial.steps));
  const row = (cell) => trials.map((trial) => h("div.cell", {}, cell(trial)));
  const stepRow = (_, i) => row((trial) => i < trial.steps && stepView(trial, i));
  const unplaced = ({ blame }) => blame && blame.step == null && blameView(blame);
  return h(
    "div.columns",
    { "--columns": trials.length },
    trials.map((trial) => h("div.cell.head", {}, trialLink(trial, key))),
    row((trial) => [unplaced(trial), h("div.seen", {}, trial.opening.map(messageView))]),
    Array.from({ length }, stepRow),
  );
}

/**
 * The root's children are the distinct openings, and each node below them is one step.
 * Trials share a node while all that was said is equal, ids of calls aside. The first
 * `parent.shared` steps of a branch are its parent's nodes, whatever their copies hold.
 */
function prefixTree(trials) {
  const node = () => ({ children: new Map(), visits: [], ends: [] });
  const [root, paths] = [node(), new Map()];
  const said = (messages) => JSON.stringify(messages, (name, v) => (name === "id" ? undefined : v));
  const child = (from, name) => from.children.get(name) ?? from.children.set(name, node()).get(name);

  function pathOf(trial) {
    if (paths.has(trial)) return paths.get(trial);
    paths.set(trial, []); // so that a circle of parents ends
    const named = trials.filter((t) => t !== trial && trial.parent && t.id === trial.parent.episode);
    const parent = named.find((t) => t.file === trial.file) ?? named[0];
    const path = parent ? pathOf(parent).slice(0, trial.parent.shared + 1) : [];
    if (!path.length) path.push(child(root, said(trial.opening)));
    for (const step of trial.transcript.slice(path.length - 1)) {
      path.push(child(path.at(-1), said([step.agent, step.action, step.observation])));
    }
    path.forEach((visited, depth) => visited.visits.push([trial, depth - 1]));
    path.at(-1).ends.push(trial);
    return paths.set(trial, path).get(trial);
  }
  trials.forEach(pathOf);
  return root;
}

function nodeView({ visits }) {
  const [trial, index] = visits[0];
  if (index < 0) {
    const asked = trial.opening.findLast((message) => message.role !== "system");
    return h("div.node.opening", {}, h("span.line", {}, asked ? gist(asked) : "Start"));
  }
  const own = visits.filter(([t]) => index >= (t.parent?.shared ?? 0) && t.basis === trial.basis);
  const shades = own.map(([t]) => t.transcript[index].shade).filter((shade) => shade != null);
  const mean = shades.length ? shades.reduce((a, b) => a + b) / shades.length : null;
  const shade = mean && Math.abs(mean) < 1e-12 ? 0 : mean;
  const blamed = visits.find(([t]) => t.blame?.step === index)?.[0];
  const { action, observation } = trial.transcript[index];
  const target = leadsTo({ episode: (blamed ?? trial).key, step: index + 1, tab: null });
  return h(
    "a.node",
    { ...tint(shade, trial), ...target },
    h("span.number", {}, index + 1),
    h("span.line.said", { title: gist(action) }, gist(action) || "(empty)"),
    blamed && h("span.flag", {}, "blamed"),
    shadeChip(shade, trial),
    h("span.line.muted", {}, observation.map(gist).join(" ")),
  );
}

/** A run of nodes with no fork, above the branches that follow it. */
function branchView(first, key) {
  const run = [first];
  for (let at = first; at.children.size === 1 && !at.ends.length; run.push(at)) {
    [at] = at.children.values();
  }
  const wins = first.visits.filter(([trial]) => trial.result === "success").length;
  const tally = first.visits.length > 1 && `${counted(first.visits.length, "trial")}, ${wins} succeeded`;
  const trunk = h("div.trunk", {}, tally && h("div.tally", {}, tally), run.map(nodeView));
  const last = run.at(-1);
  const ends = last.ends.length > 0 && h("div.branch", {}, h("div.ends", {}, last.ends.map((t) => trialLink(t, key))));
  const forks = [...last.children.values()].map((next) => branchView(next, key));
  return h("div.branch", {}, trunk, h("div.forks", {}, ends, forks));
}

export function treeView(trials, key) {
  const openings = [...prefixTree(trials).children.values()];
  return h("div.tree", {}, openings.map((opening) => branchView(opening, key)));
}
