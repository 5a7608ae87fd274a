// Rating, commenting on and editing a step.

import { h } from "./dom.js";

const ratingOf = (step) => step.feedback.findLast((entry) => entry.is_rating);

function editOf(step, content, calls) {
  if (step.is_text && !calls.length) return content;
  const tool_calls = calls.map(({ id, name, arguments: written }, i) => ({
    id: id ?? `call_${i}`,
    type: "function",
    function: { name, arguments: oneLine(written) },
  }));
  const message = { role: step.action.role, content: content || (calls.length ? null : "") };
  return calls.length ? { ...message, tool_calls } : message;
}

/** Lays JSON out on one line without parsing its numbers, which could lose digits. */
function oneLine(json) {
  const spaced = (token) => (token[0] === '"' ? token : token.trim() && `${token} `);
  return json.replace(/"(?:[^"\\]|\\.)*"|\s+|[,:]/g, spaced);
}

/** `save(changes, then)` stores changes to the step's rating; `edit(field)` opens the editor. */
export function ratingButtons(step, save, edit) {
  const { score } = ratingOf(step) ?? {};
  const button = (name, key, onclick, pressed) =>
    h("button.quiet", { onclick, name, title: `${name} (${key})`, "aria-pressed": pressed }, name);
  const rate = (name, key, value) =>
    button(name, key, () => save({ score: score === value ? null : value }), `${score === value}`);
  return h(
    "span.rating",
    {},
    rate("Good", "+", 1),
    rate("Neutral", "0", 0),
    rate("Bad", "-", -1),
    button("Comment", "c", () => edit("comment")),
    button("Edit", "e", () => edit("content")),
    ratingOf(step) && button("Withdraw", "x", () => save({ score: null, text: null, edit: null })),
  );
}

function field(label, control, value) {
  control.value = value ?? "";
  return h("label", {}, label, control);
}

function callFields({ id, name, arguments: written }) {
  const rows = Math.min(12, written.split("\n").length + 1);
  const tool = h("input", { name: "tool", required: "" });
  const json = h("textarea.output", { name: "arguments", rows, spellcheck: "false" });
  json.addEventListener("input", () => json.setCustomValidity(jsonFault(json.value)));
  const remove = h("button.quiet", { type: "button", onclick: () => node.remove() }, "Remove call");
  const node = h("fieldset", {}, field("Tool", tool, name), field("Arguments", json, written), remove);
  node.read = () => ({ id, name: tool.value, arguments: json.value });
  return node;
}

function jsonFault(text) {
  try {
    JSON.parse(text);
    return "";
  } catch (error) {
    return `The arguments are not JSON: ${error.message}`;
  }
}

/** A form for the comment and, `withEdit`, for the action as it should have been. */
export function ratingEditor(step, withEdit, save, close) {
  const shown = ratingOf(step)?.edit ?? step.action;
  const comment = h("textarea", { name: "comment", rows: 2 });
  const content = h("textarea", { name: "content", rows: 4 });
  const calls = h("div", {}, (shown.calls ?? []).map(callFields));
  const newCall = () => ({ id: `call_${Date.now().toString(36)}`, name: "", arguments: "{}" });
  const add = () => calls.append(callFields(newCall()));

  function onsubmit(event) {
    event.preventDefault();
    const edit = editOf(step, content.value, [...calls.children].map((call) => call.read()));
    const text = (step.action.text ?? "").replace(/\r\n?/g, "\n"); // as a text area gives it back
    const original = editOf(step, text, step.action.calls ?? []);
    const differs = JSON.stringify(edit) !== JSON.stringify(original);
    save({ text: comment.value.trim() || null, ...(withEdit && { edit: differs ? edit : null }) }, close);
  }
  function onkeydown(event) {
    if (event.key === "Escape") close();
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  }
  const form = h(
    "form.editor",
    { onsubmit, onkeydown },
    withEdit && [field("What it should have said", content, shown.text), calls],
    field("Comment", comment, ratingOf(step)?.text),
    h(
      "div.buttons",
      {},
      h("button.primary", { title: "Ctrl+Enter" }, "Save"),
      h("button", { type: "button", onclick: close }, "Cancel"),
      withEdit && h("button.quiet", { type: "button", onclick: add }, "Add a tool call"),
    ),
  );
  return form;
}
