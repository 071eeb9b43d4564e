// The last minute of /metrics, for all of the server's clients together.

const POINTS = 60;

const grown = (name, now, before) => now[name] - before[name];
const meanMs = (name) => (now, before) =>
  (1000 * grown(`${name}_seconds_sum`, now, before)) / grown(`${name}_seconds_count`, now, before);

// A value that is not a number leaves a gap.
const plots = [
  {
    id: "throughput",
    unit: "tokens/s",
    value: (now, before) => grown("generated_tokens_total", now, before) / grown("seconds", now, before),
  },
  { id: "first-token", unit: "ms", value: meanMs("time_to_first_token") },
  { id: "between-tokens", unit: "ms", value: meanMs("inter_token_latency") },
  { id: "cache", unit: "%", value: (now) => 100 * now.kv_cache_usage_ratio },
].map((plot) => ({ ...plot, values: [] }));

async function read() {
  const text = await (await fetch("metrics")).text();
  const series = [...text.matchAll(/^octavo_(\w+) (\S+)$/gm)].map(([, name, value]) => [name, Number(value)]);
  return { ...Object.fromEntries(series), seconds: performance.now() / 1000 };
}

const format = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((step) => step * power >= value);
}

function draw({ id, unit, values }) {
  const figure = document.getElementById(id);
  const known = values.filter(Number.isFinite);
  figure.querySelector("output").textContent = known.length ? `${format(known.at(-1))} ${unit}` : "–";

  const canvas = figure.querySelector("canvas");
  const { clientWidth: width, clientHeight: height } = canvas;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const colour = (name) => getComputedStyle(canvas).getPropertyValue(name);
  const top = roundUp(Math.max(...known, 0) || 1);
  const left = 44;
  const x = (index) => width - 3 - ((values.length - 1 - index) * (width - 3 - left)) / (POINTS - 1);
  const y = (value) => height - 8 - (value / top) * (height - 18);

  Object.assign(pen, { font: "11px system-ui, sans-serif", textAlign: "right", textBaseline: "middle" });
  for (const level of [0, top / 2, top]) {
    pen.fillStyle = colour("--line");
    pen.fillRect(left, Math.round(y(level)), width, 1);
    pen.fillStyle = colour("--faint");
    pen.fillText(format(level), left - 6, y(level));
  }
  pen.strokeStyle = pen.fillStyle = colour("--accent");
  pen.lineWidth = 1.5;
  pen.beginPath();
  values.forEach((value, index) => {
    if (!Number.isFinite(value)) return;
    pen[Number.isFinite(values[index - 1]) ? "lineTo" : "moveTo"](x(index), y(value));
    pen.fillRect(x(index) - 1.5, y(value) - 1.5, 3, 3);
  });
  pen.stroke();
}

function describe(now) {
  if (now.requests_running === undefined) return "The engine is not running.";
  const hits = format(100 * now.prefix_cache_hit_ratio);
  return `${now.requests_running} running · ${now.requests_waiting} waiting · ${hits}% cache hits`;
}

let before = {};

async function tick() {
  const now = document.hidden ? {} : await read().catch(() => ({}));
  for (const plot of plots) {
    const value = plot.value(now, before);
    plot.values = [...plot.values.slice(1 - POINTS), value >= 0 ? value : NaN];
    draw(plot);
  }
  document.getElementById("load").textContent = describe(now);
  before = now;
  setTimeout(tick, 1000);
}

tick();
