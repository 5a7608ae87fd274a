// A line chart of some metric against updates, for several runs.

import { figure, fill, h, svg } from "./dom.js";

const MARGIN = { left: 52, right: 14, top: 10, bottom: 24 };

/** Round numbers from at most `low` to at least `high`. */
function ticks(low, high, count, least = 0) {
  const rough = Math.max((high - low || Math.abs(high) || 1) / count, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((size) => size * power >= rough * 0.999);
  const first = Math.floor(low / step + 1e-9);
  const length = Math.max(2, Math.ceil(high / step - 1e-9) - first + 1);
  return Array.from({ length }, (_, i) => (first + i) * step);
}

const extent = (values) =>
  values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);

/**
 * Each of `lines` is {colour, label, points, heldOut, faint, log}, and a point is
 * [update, value], with [low, high] after them where it has an interval.
 */
export function chart({ title, lines, width, height, format = figure, range = [], onpick }) {
  const points = lines.flatMap((line) => line.points);
  const last = Math.max(1, extent(points.map(([update]) => update))[1]);
  const xs = ticks(0, last, width / 90, 1).filter((tick) => tick <= last);
  const ys = ticks(...extent([...range, ...points.flatMap((point) => point.slice(1))]), height / 55);
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const x = (update) => MARGIN.left + (update / last) * (right - MARGIN.left);
  const y = (value) => bottom - ((value - ys[0]) / (ys.at(-1) - ys[0])) * (bottom - MARGIN.top);
  const trace = (through, i) => through.map((p) => `${x(p[0]).toFixed(1)},${y(p[i]).toFixed(1)}`);

  function lineView({ colour, points: through, heldOut, faint }) {
    const sure = through.filter((point) => point.length > 2);
    const band = [...trace(sure, 2), ...trace(sure, 3).reverse()];
    const dot = ([update, value, low, high]) => [
      low != null && svg("line.interval", { x1: x(update), x2: x(update), y1: y(low), y2: y(high) }),
      svg("circle", { cx: x(update), cy: y(value), r: 3.5 }),
    ];
    return svg(
      heldOut ? "g.held-out" : faint ? "g.faint" : "g",
      { "--colour": colour },
      sure.length > 1 && svg("polygon", { points: band.join(" ") }),
      svg("polyline", { points: trace(through, 1).join(" ") }),
      (heldOut || through.length === 1) && through.map(dot),
    );
  }

  const rule = svg("line.rule", { y1: MARGIN.top, y2: bottom, visibility: "hidden" });
  const tip = h("div.tip", { hidden: "" });
  function nearest({ offsetX }) {
    const gap = ([update]) => Math.abs(x(update) - offsetX);
    const heldOut = lines.flatMap((line) => (line.heldOut ? line.points : []));
    return (heldOut.find((p) => gap(p) < 5) ?? points.reduce((a, b) => (gap(b) < gap(a) ? b : a)))[0];
  }
  function onpointermove(event) {
    const update = nearest(event);
    const rows = lines.map(({ colour, label, points: through }) => {
      const [, value, low, high] = through.find((point) => point[0] === update) ?? [];
      const interval = low != null && ` (${format(low)} to ${format(high)})`;
      const swatch = h("span.swatch", { "--colour": colour });
      return value != null && h("div", {}, swatch, `${label} `, h("strong", {}, format(value)), interval);
    });
    for (const end of ["x1", "x2"]) rule.setAttribute(end, x(update));
    rule.setAttribute("visibility", "visible");
    fill(tip, h("div.muted", {}, `Update ${update}`), rows).hidden = false;
    tip.classList.toggle("left", x(update) > width / 2);
  }
  function onpointerleave() {
    tip.hidden = true;
    rule.setAttribute("visibility", "hidden");
  }
  const onclick = (event) => onpick(nearest(event));
  const picture = svg(
    "svg",
    { width, height, role: "img", "aria-label": `${title} by update`, onpointermove, onpointerleave, onclick },
    ys.map((tick) => [
      svg("line.grid", { x1: MARGIN.left, x2: right, y1: y(tick), y2: y(tick) }),
      svg("text", { x: MARGIN.left - 8, y: y(tick) + 4, "text-anchor": "end" }, format(tick)),
    ]),
    xs.map((tick) => svg("text", { x: x(tick), y: height - 6, "text-anchor": "middle" }, figure(tick))),
    lines.map(lineView),
    rule,
  );
  return h("figure", {}, h("figcaption", {}, title), picture, tip);
}
