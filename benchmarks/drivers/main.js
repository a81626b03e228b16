// Runs a driver on Node, as __main__.py does one in Python. It exports the functions that __init__.py lists.
const { createInterface } = require("node:readline");
const { setTimeout: sleep } = require("node:timers/promises");
const { now } = require("./probe.js");
const { paced, saturating } = require("./sustained.js");

const [name, role] = process.argv.slice(2);
const driver = require(`./${name}.js`);

const common = {
  async setup() {
    await driver.setup();
    return [process.execPath, __filename, name, "work"];
  },
  async fill(total) {
    for (let done = 0; done < total; done += 1000) await driver.many(Math.min(1000, total - done));
  },
  async rate(size, seconds) {
    const step = size === 1 ? () => driver.one(0) : () => driver.many(size);
    await step();
    const began = now();
    let calls = 0;
    for (; now() - began < seconds; calls++) await step();
    return (calls * size) / (now() - began);
  },
  async trickle(count) {
    for (let sent = 0; sent < count; sent++) {
      await sleep(20 + 20 * Math.random());
      await driver.one(now());
    }
  },
  paced: (...values) => paced(driver.submit, ...values),
  saturating: (...values) => saturating(driver.submit, ...values),
};

async function serve() {
  console.log = console.info = console.error; // Standard output is for the replies.
  for await (const line of createInterface({ input: process.stdin })) {
    const [command, ...values] = JSON.parse(line);
    const answer = await (common[command] ?? driver[command])(...values);
    process.stdout.write(`${JSON.stringify(answer ?? null)}\n`);
  }
  process.exit();
}

role === "work" ? driver.work() : serve();
