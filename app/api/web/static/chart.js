import { el, setText, svg } from "./dom.js";
import { count, sum } from "./format.js";

const SECONDS = 120;
const HEIGHT = 100;

/** The last two minutes of one or more series. The first is the headline figure. */
export class Chart {
  #samples = [];
  #value = el("strong", {}, "0");
  #unit = el("span", { class: "muted" });
  #peak = el("span", { class: "muted" });
  #plot = svg("svg", {
    viewBox: `0 0 ${SECONDS} ${HEIGHT}`,
    preserveAspectRatio: "none",
    "aria-hidden": true,
  });

  /** Each series is `{field, unit, colour}`, and plots that field summed over the models. */
  constructor(title, series) {
    this.series = series;
    const reading = el("p", { class: "reading" }, this.#value, this.#unit);
    const caption = el("figcaption", {}, el("h3", {}, title), this.#peak, reading);
    this.node = el("figure", { class: "chart card" }, caption, this.#plot);
  }

  add(models) {
    const values = this.series.map(({ field }) => sum(models, (model) => model[field]));
    const now = performance.now() / 1000;
    this.#samples = [...this.#samples.filter(({ time }) => now - time < SECONDS), { time: now, values }];
    const peak = Math.max(...this.#samples.flatMap((sample) => sample.values));
    const units = this.series.map(({ unit }, i) => (i ? `${count(values[i])} ${unit}` : unit));
    setText(this.#value, count(values[0]));
    setText(this.#unit, units.join(" · "));
    setText(this.#peak, `peak ${count(peak)}`);
    this.#plot.replaceChildren(...this.series.map((_, i) => this.#draw(i, now, peak || 1)).reverse());
  }

  #draw(index, now, peak) {
    const points = this.#samples.map(({ time, values }) => [
      SECONDS - (now - time),
      HEIGHT * (0.94 - (0.86 * values[index]) / peak),
    ]);
    const area = [[points[0][0], HEIGHT], ...points, [SECONDS, HEIGHT]];
    return svg(
      "g",
      { class: this.series[index].colour },
      svg("polygon", { points: area.join(" ") }),
      svg("polyline", { points: points.join(" ") }),
    );
  }
}
