// The figures behind one report's charts: the page's own, or a window's that a collector gave.

// The step that holds a moment: -1 before the first edge, and the number of steps after the last.
function stepAt(edges, seconds) {
  let [low, high] = [-1, edges.length];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (edges[middle] <= seconds) low = middle;
    else high = middle;
  }
  return low;
}

// Of each node, or of each GPU of a single node. chart_data.py has the format.
class Rows {
  static async read(data, steps) {
    const packed = Uint8Array.from(atob(data.packed), (each) => each.charCodeAt(0));
    const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
    const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
    return Object.assign(new Rows(), data, { steps, bytes }).judged();
  }

  // The low, mean and high of a step, or null.
  watts(row, step) {
    const size = this.names.length * this.steps, at = row * this.steps + step;
    const plane = (number) => this.bytes[number * size + at] + 256 * this.bytes[(number + 3) * size + at];
    const mean = plane(0) - 1, quantum = this.quanta[row];
    return mean < 0 ? null : [(mean - plane(1)) * quantum, mean * quantum, (mean + plane(2)) * quantum];
  }

  // All that is told of a step. `rounding` is how far off the page may have it, if four digits show that.
  step(row, step) {
    const [low, mean, high] = this.watts(row, step) ?? [null, null, null];
    return { low, mean, high, median: this.median[step], rounding: this.coarse ? this.quanta[row] / 2 : 0 };
  }

  // What each cell shows on either scale. `_cells` in heat_map.py is alike.
  judged() {
    const [shown, off] = (this.cells = [0, 1].map(() => new Float32Array(this.names.length * this.steps).fill(NaN)));
    const [leastLow, leastMean, mostMean, mostHigh] = this.bounds;
    for (let at = 0; at < off.length; at++) {
      const step = at % this.steps, watts = this.watts((at - step) / this.steps, step);
      if (!watts) continue;
      const [low, mean, high] = watts;
      const down = Math.min(0, low - leastLow[step], mean - leastMean[step]);
      const up = Math.max(0, mean - mostMean[step], high - mostHigh[step]);
      off[at] = -down > up ? down : up;
      shown[at] = off[at] < -this.notable ? low : off[at] > this.notable ? high : mean;
    }
    return this;
  }

  // Of those rows and steps, the cell that is furthest off, which a mean would hide.
  // If none stands out, it is one of the step `usual`.
  furthest(rows, first, last, usual = (first + last) >> 1) {
    let [best, far] = [rows[0] * this.steps + first, -1];
    for (const row of rows) {
      for (let at = row * this.steps + first; at <= row * this.steps + last; at++) {
        if (Math.abs(this.cells[1][at]) > far) [best, far] = [at, Math.abs(this.cells[1][at])];
      }
    }
    if (first < last && far <= this.notable) return this.furthest(rows, usual, usual);
    return { at: best, row: Math.floor(best / this.steps), step: best % this.steps };
  }
}

// With `zeroMs`, seconds count from that moment, and not from the start of this report.
async function readFigures(section, zeroMs) {
  const data = JSON.parse(section.querySelector("script").textContent);
  const shift = (data.zeroMs - (zeroMs ?? data.zeroMs)) / 1000;
  for (const each of [data, ...data.closeUps]) each.edges = each.edges.map((edge) => edge + shift);
  data.rows &&= await Rows.read(data.rows, data.edges.length - 1);
  return { ...data, totals: section.querySelector(".totals"), maps: section.querySelector(".maps") };
}

// One node's steps in a view. Where it dipped, the finer ones of the close-up stand in.
function traceOf({ edges, rows, closeUps }, name, from, to) {
  const row = rows?.names.indexOf(name) ?? -1;
  if (row < 0) return [];
  let steps = rows.median.map((_, step) => ({ from: edges[step], to: edges[step + 1], ...rows.step(row, step) }));
  const near = closeUps.find((each) => each.name === name);
  const [first, last] = [near?.edges[0], near?.edges.at(-1)];
  const finer = near && near.watts.length > 1.5 * (stepAt(edges, last) - stepAt(edges, first));
  if (finer && to - from <= 3 * (last - first)) {
    steps = [
      ...steps.filter((each) => each.from < first).map((each) => ({ ...each, to: Math.min(each.to, first) })),
      ...near.watts.map((mean, at) => ({ from: near.edges[at], to: near.edges[at + 1], low: mean, mean, high: mean, median: near.median[at] })),
      ...steps.filter((each) => each.to > last).map((each) => ({ ...each, from: Math.max(each.from, last) })),
    ];
  }
  return steps.filter((each) => each.to > from && each.from < to);
}
