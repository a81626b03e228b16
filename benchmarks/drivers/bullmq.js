// BullMQ on Node: the counterpart of __main__.py, probe.py and a driver in one.
const { appendFileSync } = require("node:fs");
const { createInterface } = require("node:readline");
const { setTimeout: sleep } = require("node:timers/promises");
const { Queue, Worker } = require("bullmq");

const { url, keep, marks, total } = JSON.parse(process.env.BENCHMARK);
const { hostname, port } = new URL(url);
const connection = { host: hostname, port: Number(port) };
const now = () => (performance.timeOrigin + performance.now()) / 1000;
const mark = (kind, value) => appendFileSync(marks, `${kind} ${value} ${process.pid}\n`);

function work() {
  let starts = 0;
  const handler = async ({ data }) => {
    if (data.sent) mark("pickup", now() - data.sent);
    if (++starts === 1) mark("first", now());
    if (total && starts >= total) mark(starts === total ? "last" : "extra", now());
    return 1;
  };
  new Worker("default", handler, { connection, concurrency: 100 });
}

async function serve() {
  const queue = new Queue("default", { connection, defaultJobOptions: { removeOnComplete: !keep } });
  const one = (sent) => queue.add("noop", { sent });
  const many = (length) => queue.addBulk(Array.from({ length }, () => ({ name: "noop", data: { sent: 0 } })));
  const commands = {
    async setup() {
      await queue.waitUntilReady();
      return [process.execPath, __filename, "work"];
    },
    async fill(count) {
      for (let done = 0; done < count; done += 1000) await many(Math.min(1000, count - done));
    },
    async rate(size, seconds) {
      const step = size === 1 ? () => one(0) : () => many(size);
      await step();
      const began = now();
      let calls = 0;
      for (; now() - began < seconds; calls++) await step();
      return (calls * size) / (now() - began);
    },
    async trickle(count) {
      for (let sent = 0; sent < count; sent++) {
        await sleep(20 + 20 * Math.random());
        await one(now());
      }
    },
    unacknowledged: () => queue.getJobCountByTypes("waiting", "active", "failed"),
    results: () => queue.getCompletedCount(),
  };
  for await (const line of createInterface({ input: process.stdin })) {
    const [name, ...values] = JSON.parse(line);
    console.log(JSON.stringify((await commands[name](...values)) ?? null));
  }
  await queue.close();
}

process.argv[2] === "work" ? work() : serve();
