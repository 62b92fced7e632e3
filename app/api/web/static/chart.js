import { el, setText, svg } from "./dom.js";
import { count, joined, sum } from "./format.js";

const SECONDS = 120;
const HEIGHT = 100;
// Readings further apart than this have a gap between them, as when the tab was hidden.
const GAP_SECONDS = 4;

// A measure takes one model's reading, and gives a value for the time until its `next` reading.

export const level = (field) => (reading) => reading.next[field];

/** A counter that fell has started again. */
const growth = (field, from, to) => Math.max(to[field] - from[field], 0);

export const rate = (field) => (from) => growth(field, from, from.next) / growth("time", from, from.next);

/** A pass's tokens count only at its end, and are then spread over its time. NaN is not yet known. */
export function prefillRate(from) {
  let to = from.next;
  while (to.is_prefilling && to.prefilled_tokens === from.prefilled_tokens) {
    if (!to.next) return to.prefill_tokens_per_second || NaN;
    to = to.next;
  }
  const seconds = Math.max(growth("prefill_seconds", from, to), growth("time", from, from.next));
  return growth("prefilled_tokens", from, to) / seconds;
}

/** The last two minutes of one or more series. The first is the headline figure. */
export class Chart {
  // Each is a list of `{time, readings}` with no gap in it.
  #runs = [];
  #last = null;
  #value = el("strong", {}, "–");
  #unit = el("span", { class: "muted" });
  #peak = el("span", { class: "muted" });
  #plot = svg("svg", {
    viewBox: `0 0 ${SECONDS} ${HEIGHT}`,
    preserveAspectRatio: "none",
    "aria-hidden": true,
  });

  /** Each series is `{measure, unit, colour}`, and shows the sum of all models. */
  constructor(title, series) {
    this.series = series;
    const reading = el("p", { class: "reading" }, this.#value, this.#unit);
    const caption = el("figcaption", {}, el("h3", {}, title), this.#peak, reading);
    this.node = el("figure", { class: "chart card" }, caption, this.#plot);
  }

  /** Takes a reading of the models, or null if there is none. */
  add(models, now = performance.now() / 1000) {
    const last = this.#last;
    this.#last = models && { time: now, models: new Map(models.map((model) => [model.id, { ...model, time: now }])) };
    this.#runs = this.#runs.map((run) => run.filter(({ time }) => now - time < SECONDS));
    if (models && last && now - last.time < GAP_SECONDS) {
      for (const [id, reading] of last.models) reading.next = this.#last.models.get(id);
      this.#runs.at(-1).push({ time: now, readings: [...last.models.values()].filter(({ next }) => next) });
    } else {
      this.#runs = [...this.#runs.filter((run) => run.length), []];
    }
    this.#draw(now);
  }

  clear() {
    this.#runs = [];
    this.add(null);
  }

  #draw(now) {
    const measured = ({ time, readings }) => ({ time, values: this.series.map(({ measure }) => sum(readings, measure)) });
    const runs = this.#runs.map((run) => run.map(measured));
    const peak = Math.max(0, ...runs.flat().flatMap((sample) => sample.values).filter(Boolean));
    const latest = runs.at(-1).at(-1)?.values;
    const shown = this.series.map((_, index) => (latest?.[index] >= 0 ? count(latest[index]) : "–"));
    const units = this.series.map(({ unit }, index) => (index ? `${shown[index]} ${unit}` : unit));
    setText(this.#value, shown[0]);
    setText(this.#unit, joined(...units, latest?.includes(NaN) && "timing the first pass"));
    setText(this.#peak, `peak ${count(peak)}`);
    const drawn = runs.filter((run) => run.length);
    const lines = this.series.flatMap((_, index) => drawn.map((run) => this.#line(run, index, now, peak || 1)));
    this.#plot.replaceChildren(...lines.reverse());
  }

  #line(run, index, now, peak) {
    const points = run.map(({ time, values }) => [
      SECONDS - (now - time),
      HEIGHT * (0.94 - (0.86 * (values[index] || 0)) / peak),
    ]);
    const area = [[points[0][0], HEIGHT], ...points, [points.at(-1)[0], HEIGHT]];
    return svg(
      "g",
      { class: this.series[index].colour },
      svg("polygon", { points: area.join(" ") }),
      svg("polyline", { points: points.join(" ") }),
    );
  }
}
