// Draws what the route asks for, and again whenever the logs change.

import { showCurves } from "./curves.js";
import { markStep, showDetail } from "./detail.js";
import { byId, counted, fill, h, joined, percent } from "./dom.js";
import { setUpKeys } from "./keys.js";
import { listed, markRow, setUpFilters, showList } from "./list.js";
import { leadsTo, route } from "./route.js";
import { known, latest, source } from "./source.js";

const POLL_MS = 1000;

const hasRuns = () => known.state.logs.some((log) => log.is_run);
const viewName = () => (hasRuns() && (route().view ?? (route().episode ? "" : "curves")) === "curves" ? "curves" : "episodes");

/** The state that the episodes on show were drawn from. */
let drawnState = null;

async function render() {
  const view = viewName();
  for (const name of ["curves", "episodes"]) byId(name).hidden = name !== view;
  for (const tab of byId("views").children) tab.ariaCurrent = tab.dataset.view === view ? "page" : null;
  if (view === "curves") return showCurves();
  byId("episodes").classList.toggle("chosen", Boolean(route().episode));
  const changed = drawnState !== (drawnState = JSON.stringify(known.state));
  const listing = showList(changed);
  if (!route().episode) await listing;
  const key = () => route().episode ?? listed.rows[0]?.key;
  await Promise.all([listing.then(() => markRow(key())), showDetail(key(), changed)]);
}

const drawState = latest(({ logs = [], warnings = [], error }) => {
  const total = (name) => logs.reduce((sum, log) => sum + log[name], 0);
  const phase = ["reading", "crediting"].find((name) => logs.some((log) => log.phase === name));
  const rate = logs.length === 1 && !logs[0].is_run && total("judged") && total("successes") / total("judged");
  const status = joined(
    logs.length === 1 ? logs[0].name : counted(logs.length, "log"),
    counted(total("episodes"), "episode"),
    rate !== false && total("judged") && `${percent(rate)} success`,
    { reading: "reading…", crediting: "computing credit…" }[phase],
  );
  if (!error) fill(byId("status"), status);
  const errors = [error, ...logs.flatMap((log) => log.errors)].filter(Boolean);
  const notice = (kind) => (text) => {
    const dismiss = (event) => (dismissed.add(text), event.target.parentNode.remove());
    const button = kind === "warning" && h("button.quiet", { onclick: dismiss }, "Dismiss");
    return !dismissed.has(text) && h(`div.notice.${kind}`, {}, h("span", {}, text), button);
  };
  fill(byId("notices"), errors.map(notice("error")), warnings.map(notice("warning")));
});
const dismissed = new Set();

function start(state) {
  document.title = `${state.logs.map((log) => log.name).join(", ")} · perstep`;
  const tab = (view, label) => h("a", { ...leadsTo({ view }), "data-view": view }, label);
  fill(byId("views"), hasRuns() && [tab("curves", "Curves"), tab("episodes", "Episodes")]);
  setUpFilters(state);
  addEventListener("hashchange", render);
  addEventListener("resize", () => viewName() === "curves" && showCurves());
  addEventListener("rated", markStep);
}

async function poll() {
  try {
    if (document.hidden && known.state) return;
    const asking = source.state();
    await drawState(asking);
    const [isFirst, state] = [!known.state, await asking.catch(() => null)];
    if (!state) return;
    known.state = state;
    if (isFirst) start(state);
    await render();
  } finally {
    if (source.live) setTimeout(poll, POLL_MS);
  }
}

setUpKeys();
poll();
