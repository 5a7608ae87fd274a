// Messages, tool calls and feedback, laid out for reading.

import { clipped, counted, fill, fold, h, signed, unfolded } from "./dom.js";

const MOST_CHARACTERS = 900;
const MOST_LINES = 9;

/** Text, of which a long one shows its start until it is asked for whole. */
function longText(selector, text) {
  const start = text.slice(0, MOST_CHARACTERS).split("\n").slice(0, MOST_LINES).join("\n");
  if (text.length - start.length < 120 || unfolded.has(text)) return h(selector, {}, text);
  const label = `Show all ${counted(text.length, "character")}`;
  const onclick = () => {
    unfolded.add(text);
    fill(node, text);
  };
  const node = h(selector, {}, start, " … ", h("button.more", { onclick }, label));
  return node;
}

/** Text with the spans of feedback marked. Spans count code points, and may overlap. */
function spannedText(text, entries) {
  const points = Array.from(text);
  const ends = entries.flatMap((entry) => entry.span).filter((i) => i > 0 && i < points.length);
  const cuts = [...new Set([0, ...ends, points.length])].sort((a, b) => a - b);
  const pieces = cuts.slice(1).map((end, i) => {
    const piece = points.slice(cuts[i], end).join("");
    const over = entries.filter(({ span }) => span[0] <= cuts[i] && end <= span[1]);
    const title = over.map((entry) => `${entry.source}: ${entry.text ?? entry.score ?? ""}`);
    const lowest = Math.min(...over.map((entry) => entry.score ?? 0));
    return over.length ? h(`mark.${moodOf(lowest)}`, { title: title.join("\n") }, piece) : piece;
  });
  return h("div.text", {}, pieces);
}

const moodOf = (score) => (score > 0 ? "good" : score < 0 ? "bad" : "");

function callView({ name, fields }) {
  const rows = fields.map(([key, value]) => [h("dt", {}, key), longText("dd", value)]);
  return h("div.call", {}, h("span.name", {}, name), rows.length > 0 && h("dl", {}, rows));
}

function contentView({ reasoning, text, pretty, calls = [], images = [], remote = [], role }) {
  const isOutput = role === "tool" || pretty;
  return [
    reasoning && fold("Reasoning", reasoning, () => h("div.text.muted", {}, reasoning)),
    text && longText(isOutput ? "div.text.output" : "div.text", pretty ?? text),
    images.map((src) => h("img", { src, alt: "An image in the log", loading: "lazy" })),
    remote.map((url) => h("div.text.muted", {}, `Image, not loaded: ${url}`)),
    calls.map(callView),
    !(text || calls.length || images.length || remote.length) && h("div.muted", {}, "(empty)"),
  ];
}

export function messageView(message) {
  const who = [message.role, message.name, message.error && "error"].filter(Boolean).join(" · ");
  if (message.role === "system" && message.text?.length > 300) {
    const label = `System prompt, ${counted(message.text.length, "character")}`;
    return h("div.message", {}, fold(label, message.text, () => h("div.text", {}, message.text)));
  }
  const selector = message.error ? "div.message.error" : "div.message";
  return h(selector, {}, h("div.who", {}, who), contentView(message));
}

/** A step's "action" or "observation". Where feedback marks spans, it is the text they count in. */
export function sideView(step, target) {
  const entries = step.feedback.filter((entry) => entry.span && entry.target === target);
  const marked = entries.length > 0 && spannedText(step.spanned[target], entries);
  if (target === "action") return h("div.action", {}, marked || contentView(step.action));
  if (marked) return h("div.message", {}, h("div.who", {}, target), marked);
  return step.observation.map(messageView);
}

export function feedbackView(entry) {
  const about = [entry.kind === "value" && "value", entry.target !== "action" && "on the observation"];
  const tags = { kept: "span", removed: "del", added: "ins" };
  const changes = entry.changes?.map(([kind, text]) => h(tags[kind], {}, text));
  return h(
    "div.feedback",
    {},
    h("span.source", {}, [entry.source, ...about].filter(Boolean).join(" · ")),
    entry.score != null && h(`span.score.${moodOf(entry.score)}`, {}, signed(entry.score)),
    entry.quote && h("q", {}, clipped(entry.quote, 80)),
    entry.text && longText("span.text", entry.text),
    changes && h("div.text.changes", {}, changes),
  );
}

export function blameView({ cause, why, evidence, shows }) {
  const caveat = shows === "symptom" && "a symptom; the cause may lie earlier";
  return h(
    "div.blame",
    {},
    h("div", {}, h("strong", {}, cause), caveat && h("span.muted", {}, ` · ${caveat}`)),
    h("div.text", {}, why),
    evidence && longText("div.text.output", evidence),
  );
}

export function factsView(facts, label = Object.keys(facts).join(", ")) {
  const listed = Object.entries(facts);
  const rows = () => listed.map(([name, text]) => [h("dt", {}, name), longText("dd", text)]);
  return listed.length > 0 && fold(label, JSON.stringify(facts), () => h("dl", {}, rows()));
}

/** A message on one line. */
export function gist({ text, calls = [], images, remote }) {
  const listed = ({ fields }) => fields.map(([key, value]) => (key ? `${key}=${value}` : value));
  const said = calls.map((call) => `${call.name}(${listed(call).join(", ")})`);
  const line = [text, ...said, (images || remote) && "(image)"].filter(Boolean).join(" ");
  return line.slice(0, 400).replace(/\s+/g, " ");
}
