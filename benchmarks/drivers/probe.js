// The counterpart of probe.py.
const { appendFileSync } = require("node:fs");

const settings = JSON.parse(process.env.BENCHMARK);
const now = () => (performance.timeOrigin + performance.now()) / 1000;
const mark = (kind, value) => appendFileSync(settings.marks, `${kind} ${value} ${process.pid}\n`);
let starts = 0;

function hit(sent) {
  if (sent) mark("pickup", now() - sent);
  if (++starts === 1) mark("first", now());
  if (settings.total && starts >= settings.total) mark(starts === settings.total ? "last" : "extra", now());
  return 1;
}

module.exports = { settings, now, mark, hit };
