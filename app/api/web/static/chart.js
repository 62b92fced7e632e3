import { el, setText, svg } from "./dom.js";
import { count, joined, sum } from "./format.js";

const SECONDS = 120;
const HEIGHT = 100;
// Readings further apart than this have a gap between them, as when the tab was hidden.
const GAP_SECONDS = 4;

/** A series of the models' sum of a field. */
export const level = (field) => (models) => sum(models, (model) => model[field]);

/** A series of how fast the models' counters grow. A counter that fell has started again. */
export const rate = (field) => (models, earlier, seconds) =>
  sum(models, (model) => Math.max(model[field] - (earlier.get(model.id)?.[field] ?? 0), 0)) / seconds;

/** The last two minutes of one or more series. The first is the headline figure. */
export class Chart {
  // Each is a list of samples with no gap in it.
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

  /** Each series is `{measure, unit, colour}`, where `measure` comes from `level` or `rate`. */
  constructor(title, series) {
    this.series = series;
    const reading = el("p", { class: "reading" }, this.#value, this.#unit);
    const caption = el("figcaption", {}, el("h3", {}, title), this.#peak, reading);
    this.node = el("figure", { class: "chart card" }, caption, this.#plot);
  }

  /** Takes a reading of the models, or null if there is none. */
  add(models) {
    const now = performance.now() / 1000;
    const last = this.#last;
    this.#last = models && { time: now, models: new Map(models.map((model) => [model.id, model])) };
    this.#runs = this.#runs.map((run) => run.filter(({ time }) => now - time < SECONDS));
    let values = null;
    if (models && last && now - last.time < GAP_SECONDS) {
      values = this.series.map(({ measure }) => measure(models, last.models, now - last.time));
      this.#runs.at(-1).push({ time: now, values });
    } else {
      this.#runs = [...this.#runs.filter((run) => run.length), []];
    }
    this.#draw(values, now);
  }

  #draw(values, now) {
    const peak = Math.max(0, ...this.#runs.flat().flatMap((sample) => sample.values));
    const shown = this.series.map((_, index) => (values ? count(values[index]) : "–"));
    setText(this.#value, shown[0]);
    setText(this.#unit, joined(...this.series.map(({ unit }, i) => (i ? `${shown[i]} ${unit}` : unit))));
    setText(this.#peak, `peak ${count(peak)}`);
    const runs = this.#runs.filter((run) => run.length);
    const lines = this.series.flatMap((_, index) => runs.map((run) => this.#line(run, index, now, peak || 1)));
    this.#plot.replaceChildren(...lines.reverse());
  }

  #line(run, index, now, peak) {
    const points = run.map(({ time, values }) => [
      SECONDS - (now - time),
      HEIGHT * (0.94 - (0.86 * values[index]) / peak),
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
