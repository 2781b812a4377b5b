// The readout, and zooming and choosing, by mouse, touch and keyboard alike.

const DRAG_PX = 6;
const SNAP_PX = 4;

const readout = document.body.appendChild(element("div", "readout screen"));
Object.assign(readout, { hidden: true, role: "status" });

const spread = ({ low, mean, high, median, rounding }) => [
  ...(high > low ? [`mean: ${si(mean, "W")}`, `lowest: ${si(low, "W")}`, `highest: ${si(high, "W")}`] : [si(mean, "W")]),
  ...(rounding && mean !== null ? [`(rounded by up to ${si(rounding, "W", 2)})`] : []),
  `median of all: ${si(median, "W")}`,
];

// What a plot has at a moment and a line: the step's `from` and `to`, `lines` of text, and any node's `name`.
function reading(view, plot, seconds, line, snapS) {
  const { edges, series, rows } = view.shown;
  if (plot.closest(".trace")) {
    const step = view.trace.find((each) => each.to > seconds);
    return step && { ...step, lines: [view.name, ...spread(step)] };
  }
  let step = stepAt(edges, seconds);
  if (step < 0 || step >= edges.length - 1) return null;
  if (!plot.matches(".rows")) {
    const told = series.filter(([name, , values]) => name !== "of that, estimated" || values[step]);
    const lines = told.map(([name, unit, values]) => `${name}: ${si(values[step], unit)}`);
    return { from: edges[step], to: edges[step + 1], lines };
  }
  const sharing = linesOf(rows.blocks[plot.dataset.block])[line];
  const cell = rows.furthest(sharing, ...stepsIn(edges, seconds - snapS, seconds + snapS), step);
  step = cell.step;
  const name = rows.names[cell.row];
  return { from: edges[step], to: edges[step + 1], name, lines: [name, ...spread(rows.step(cell.row, step))] };
}

function listen(view) {
  const { section } = view;
  let [seconds, line, found, drag] = [null, 0, null, null];
  const span = () => view.to - view.from;
  const linesIn = (plot) => (plot.matches(".rows") ? linesOf(view.shown.rows.blocks[plot.dataset.block]).length : 1);
  // Detail may arrive during a drag, and replace its plot.
  const dragged = () => view.find(`[data-key="${drag.key}"]`) ?? view.find(".plot");
  const shareOf = (plot, { clientX }) => clamp((clientX - plot.getBoundingClientRect().left) / plot.clientWidth, 0, 1 - 1e-9);

  function mark(name, ...shares) {
    section.classList.toggle(name, shares.length > 0);
    section.style.setProperty(`--${name}-from`, `${100 * Math.min(...shares, 1)}%`);
    section.style.setProperty(`--${name}-to`, `${100 * Math.max(...shares, 0)}%`);
  }

  function hide() {
    readout.hidden = true;
    mark("pointed");
  }

  function show(plot, snapPx = 0) {
    found = reading(view, plot, seconds, line, (snapPx * span()) / plot.clientWidth);
    if (!found) return hide();
    const stepS = found.to - found.from, share = (seconds - view.from) / span(), box = plot.getBoundingClientRect();
    const when = `${elapsed(found.from, stepS)} to ${elapsed(found.to, stepS)} · ${view.utc(found.from).slice(11, stepS < 1 ? 23 : 19)} UTC`;
    readout.hidden = false;
    readout.textContent = [when, ...found.lines].join("\n");
    const x = box.left + share * box.width, y = box.top + ((line + 0.5) / linesIn(plot)) * box.height;
    readout.style.left = `${clamp(share < 0.5 ? x + 14 : x - 14 - readout.offsetWidth, 0, document.documentElement.clientWidth - readout.offsetWidth)}px`;
    readout.style.top = `${scrollY + Math.max(0, y - readout.offsetHeight - 10)}px`;
    mark("pointed", share);
  }

  function point(plot, event) {
    const box = plot.getBoundingClientRect();
    seconds = view.from + shareOf(plot, event) * span();
    line = clamp(Math.floor(((event.clientY - box.top) / box.height) * linesIn(plot)), 0, linesIn(plot) - 1);
    show(plot, SNAP_PX * (event.pointerType === "touch" ? 3 : 1));
  }

  function choose(change) {
    view.go(change);
    view.find(".trace").scrollIntoView({ block: "nearest" });
  }

  // To the middle of the next step, or of the tenth.
  function stride(plot, steps) {
    for (let left = Math.abs(steps); left > 0; left--) {
      const here = reading(view, plot, seconds, line, 0), hair = span() / 1e7;
      const next = here && reading(view, plot, steps < 0 ? here.from - hair : here.to + hair, line, 0);
      if (next && next.to > view.from && next.from < view.to) seconds = (Math.max(next.from, view.from) + Math.min(next.to, view.to)) / 2;
    }
  }

  section.addEventListener("pointerdown", (event) => {
    const plot = event.target.closest(".plot");
    if (!plot || event.button) return hide();
    const label = event.target.closest(".names > span");
    if (label) return choose({ name: label.title });
    drag = { key: plot.dataset.key, x: event.clientX, share: shareOf(plot, event) };
    plot.setPointerCapture(event.pointerId);
    point(plot, event);
  });
  section.addEventListener("pointermove", (event) => {
    const plot = drag ? dragged() : event.target.closest(".plot");
    if (!plot) return hide();
    point(plot, event);
    if (drag && Math.abs(event.clientX - drag.x) > DRAG_PX) mark("dragged", drag.share, shareOf(plot, event));
  });
  section.addEventListener("pointerup", (event) => {
    if (!drag) return;
    const plot = dragged(), { x, share } = drag;
    drag = null;
    mark("dragged");
    if (Math.abs(event.clientX - x) > DRAG_PX) {
      const [from, to] = [share, shareOf(plot, event)].sort((a, b) => a - b).map((each) => view.from + each * span());
      hide();
      view.go({ from, to });
    } else if (found?.name) choose({ name: found.name });
  });
  section.addEventListener("pointercancel", () => {
    drag = null;
    mark("dragged");
    hide();
  });
  // A finger leaves when it is lifted, which is when its readout can first be seen.
  section.addEventListener("pointerleave", (event) => event.pointerType === "touch" || hide());
  section.addEventListener("dblclick", (event) => event.target.closest(".plot") && view.reset());
  section.addEventListener("focusout", () => drag || hide());

  section.addEventListener("keydown", (event) => {
    const plot = event.target.closest(".plot"), many = event.shiftKey ? 10 : 1;
    if (!plot || event.ctrlKey || event.metaKey || event.altKey) return;
    const keys = {
      ArrowLeft: () => stride(plot, -many),
      ArrowRight: () => stride(plot, many),
      Home: () => (seconds = view.from),
      End: () => (seconds = view.to - span() / 1e7),
      "+": () => view.zoom(0.5, seconds),
      "=": () => view.zoom(0.5, seconds),
      "-": () => view.zoom(2, seconds),
      Escape: () => view.reset(),
      ...(plot.matches(".rows") && {
        ArrowUp: () => (line = Math.max(0, line - many)),
        ArrowDown: () => (line = Math.min(linesIn(plot) - 1, line + many)),
        Enter: () => choose({ name: reading(view, plot, seconds, line, 0)?.name }),
      }),
    };
    if (!Object.hasOwn(keys, event.key)) return;
    event.preventDefault();
    if (seconds === null || seconds < view.from || seconds >= view.to) seconds = view.from + span() / 2;
    line = Math.min(line, linesIn(plot) - 1);
    keys[event.key]();
    if (document.activeElement.matches(".plot")) show(document.activeElement);
  });

  const buttons = {
    in: () => view.zoom(0.5),
    out: () => view.zoom(2),
    earlier: () => view.pan(-0.5),
    later: () => view.pan(0.5),
    reset: () => view.reset(),
    close: () => view.go({ name: null }),
    dip: ({ name, from, to }) => choose({ name, from: Number(from), to: Number(to) }),
  };
  section.addEventListener("click", ({ target }) => {
    const button = target.closest("button");
    if (button) buttons[button.value](button.dataset);
  });

  const search = view.find("input[type=search]");
  search?.addEventListener("change", () => {
    const wanted = search.value.trim().toLowerCase(), { names, what } = view.whole.rows;
    const name = names.find((each) => each.toLowerCase() === wanted) ?? names.find((each) => each.toLowerCase().includes(wanted));
    view.find(".unfound").textContent = name ? "" : `No ${what} on this map has that in its name.`;
    if (wanted && name) choose({ name });
  });
}
