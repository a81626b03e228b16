// The counterpart of sustained/starts.py and sustained/producing.py, for the plain part alone.
const { appendFileSync, readdirSync, statSync } = require("node:fs");
const { setTimeout: sleep } = require("node:timers/promises");
const { settings, now } = require("./probe.js");

const PLAIN = 0;
const RECORD_BYTES = 32;
const unwritten = [];

function record(number, due) {
  if (!unwritten.length) {
    setTimeout(() => appendFileSync(`starts-${process.pid}`, new Float64Array(unwritten.splice(0))), 50);
  }
  unwritten.push(number, PLAIN, due, now());
}

function started() {
  const files = readdirSync(".").filter((name) => name.startsWith("starts-"));
  return files.reduce((bytes, name) => bytes + statSync(name).size, 0) / RECORD_BYTES;
}

async function paced(submit, part, producer, producers, began, ends, rate) {
  const gap = () => (-Math.log(1 - Math.random()) * producers) / rate;
  let sent = 0;
  for (let due = began + gap(); due < ends; ) {
    while (due > now()) await sleep((due - now()) * 1000);
    const batch = [];
    for (const until = Math.min(now(), ends); due <= until && batch.length < settings.call_size; due += gap()) {
      batch.push({ ...settings.payload, number: producer + producers * sent++, due });
    }
    await submit(batch);
  }
  return [sent, 0, 0, 0];
}

async function saturating(submit, part, producer, producers, began, ends) {
  const [fewest, most] = settings.backlog;
  let sent = 0;
  const order = () => ({ ...settings.payload, number: producer + producers * sent++, due: now() });
  while (now() < ends) {
    const done = started();
    if (sent * producers - done > Math.min(Math.max(done / (now() - began), fewest), most)) await sleep(10);
    else await submit(Array.from({ length: settings.call_size }, order));
  }
  return [sent, 0, 0, 0];
}

module.exports = { record, paced, saturating };
