process.env.NO_LOG_SUCCESS = "1"; // Otherwise it logs a line for each job.
const { makeWorkerUtils, run } = require("graphile-worker");
const { settings, hit, mark, now } = require("./probe.js");
const { record } = require("./sustained.js");

const preset = { worker: { connectionString: settings.url, ...settings.worker } };
let utils;

const addAll = (identifier, payloads) => utils.addJobs(payloads.map((payload) => ({ identifier, payload })));

async function unfinished() {
  const query = "SELECT count(*)::int AS count FROM graphile_worker._private_jobs";
  return (await utils.withPgClient((client) => client.query(query))).rows[0].count;
}

module.exports = {
  async setup() {
    utils = await makeWorkerUtils({ preset });
    await utils.migrate();
  },
  one: (sent) => utils.addJob("noop", { sent }),
  many: (length) => addAll("noop", Array(length).fill({ sent: 0 })),
  unacknowledged: unfinished,
  submit: (orders) => (orders.length > 1 ? addAll("plain", orders) : utils.addJob("plain", orders[0])),
  unfinished,
  retained: () => 0,
  async work() {
    const taskList = { noop: ({ sent }) => void hit(sent), plain: (order) => record(order.number, order.due) };
    await run({ preset, taskList, parsedCronItems: [] });
    mark("ready", now());
  },
};
