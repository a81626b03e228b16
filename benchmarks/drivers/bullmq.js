const { Queue, Worker } = require("bullmq");
const { settings, hit } = require("./probe.js");

const { hostname, port } = new URL(settings.url);
const connection = { host: hostname, port: Number(port) };
let queue;

module.exports = {
  setup() {
    queue = new Queue("default", { connection, defaultJobOptions: { removeOnComplete: !settings.keep } });
    return queue.waitUntilReady();
  },
  one: (sent) => queue.add("noop", { sent }),
  many: (length) => queue.addBulk(Array.from({ length }, () => ({ name: "noop", data: { sent: 0 } }))),
  unacknowledged: () => queue.getJobCountByTypes("waiting", "active", "failed"),
  results: () => queue.getCompletedCount(),
  work: () => new Worker("default", async ({ data }) => hit(data.sent), { connection, concurrency: 100 }),
};
