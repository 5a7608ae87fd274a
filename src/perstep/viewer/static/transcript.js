// One episode from start to end, with each step's credit, feedback and blame.

import { counted, fill, h, joined, signed } from "./dom.js";
import { legend, shadeChip, tint, unitOf } from "./marks.js";
import { blameView, factsView, feedbackView, messageView, sideView } from "./messages.js";
import { ratingButtons, ratingEditor } from "./rating.js";
import { go, leadsTo } from "./route.js";
import { source } from "./source.js";

/** `controls` go in the step's heading. */
export function stepView(episode, index, controls) {
  const step = episode.transcript[index];
  const isBlamed = episode.blame?.step === index;
  const isCopy = index < (episode.parent?.shared ?? 0);
  const notes = joined(
    step.agent,
    step.reward && `reward ${signed(step.reward)}`,
    isCopy && "copied from the parent",
    step.continues && "continues",
    !step.train && "not trained on",
  );
  const on = (target) => [
    isBlamed && (episode.blame.target ?? "action") === target && blameView(episode.blame),
    step.feedback.filter((entry) => entry.target === target).map(feedbackView),
  ];
  return h(
    `article.step.${isBlamed ? "blamed" : ""}.${isCopy ? "copy" : ""}`,
    { ...tint(step.shade, episode), "data-step": index + 1 },
    h(
      "div.card",
      {},
      h(
        "header",
        {},
        h("a.number", leadsTo({ episode: episode.key, step: index + 1, tab: null }), `Step ${index + 1}`),
        shadeChip(step.shade, episode, `${unitOf(episode)} `),
        isBlamed && h("span.flag", {}, "blamed"),
        h("span.muted", {}, notes),
        controls,
      ),
      sideView(step, "action"),
      on("action"),
    ),
    h("div.seen", {}, sideView(step, "observation"), on("observation")),
  );
}

/** Saves go one after another, so that the last one made is the last one stored. */
let saving = Promise.resolve();

/** A step with the means to rate it. Its form outlives the redrawing that follows a save. */
function ratedStep(episode, index) {
  const [problem, slot] = [h("div.problem", { role: "alert" }), h("div")];
  const close = () => fill(slot);

  async function send(changes, then) {
    Object.assign(episode, await source.rate(episode, { ...changes, step: index }));
    then?.();
    const [before, focused] = [node, document.activeElement];
    const wasInside = before.contains(focused);
    before.replaceWith((node = draw()));
    const same = wasInside && (focused.isConnected ? focused : node.querySelector(`[name="${focused.name}"]`));
    if (same) same.focus();
    dispatchEvent(new Event("rated"));
  }
  function save(changes, then) {
    if (fill(problem, episode.cannot_rate).firstChild) return;
    const failed = (error) => fill(problem, `Not saved. ${error.message}`);
    saving = saving.then(() => send(changes, then)).catch(failed);
  }
  function edit(name) {
    if (fill(problem, episode.cannot_rate).firstChild) return;
    const control = (named) => slot.querySelector(`[name=${named}]`);
    const draft = control("comment")?.value;
    if (!control(name)) fill(slot, ratingEditor(episode.transcript[index], name === "content", save, close));
    if (draft) control("comment").value = draft;
    control(name).focus();
  }
  function draw() {
    const step = episode.transcript[index];
    const drawn = stepView(episode, index, ratingButtons(step, save, edit));
    drawn.firstChild.append(problem, slot);
    drawn.lastChild.append(factsView(step.facts) || "");
    drawn.addEventListener("click", () => go({ episode: episode.key, step: index + 1 }, { replace: true }));
    return drawn;
  }
  let node = draw();
  return node;
}

function overview(episode) {
  const cells = episode.transcript.map(({ shade }, index) => {
    const title = joined(`Step ${index + 1}`, shade != null && signed(shade));
    const attributes = { ...tint(shade, episode), ...leadsTo({ step: index + 1 }), title, tabindex: -1 };
    return h(episode.blame?.step === index ? "a.blamed" : "a", attributes);
  });
  return h("div.strip.overview", {}, cells);
}

function verdict({ blame }) {
  if (!blame) return null;
  if (blame.step == null) return blameView(blame);
  const where = h("a", leadsTo({ step: blame.step + 1 }), `Went wrong at step ${blame.step + 1}`);
  return h("div.blame.verdict", {}, where, `: ${blame.cause}`);
}

export function transcriptView(episode) {
  const { parent } = episode;
  return h(
    "div.transcript",
    {},
    overview(episode),
    legend(episode),
    verdict(episode),
    parent && h("p.muted", {}, `A branch of ${parent.episode}, after ${counted(parent.shared, "step")}.`),
    h("div.seen", {}, factsView(episode.facts, "Task, reference and other details"), episode.opening.map(messageView)),
    episode.transcript.map((_, index) => ratedStep(episode, index)),
    episode.feedback.length > 0 && [h("h3", {}, "On the whole episode"), episode.feedback.map(feedbackView)],
  );
}
