// A worker in Node 20 or later, with no packages: node worker.mjs [SERVER]
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

const server = process.argv[2] ?? "http://127.0.0.1:8765";
const lease = Number(process.env.LEASE ?? 30);
const headers = process.env.DIBS_TOKEN ? { authorization: `Bearer ${process.env.DIBS_TOKEN}` } : {};

const handlers = {
  async shout({ text, seconds = 0 }, signal) {
    await sleep(seconds * 1000, null, { signal });
    return text.toUpperCase();
  },
};

// Sends until it is answered. The request id makes every repeat the same request.
async function post(path, fields) {
  const body = JSON.stringify({ ...fields, request_id: randomUUID() });
  for (;; await sleep(500)) {
    const signal = AbortSignal.timeout(((fields.wait ?? 0) + 20) * 1000);
    const reply = await fetch(`${server}/api/v1${path}`, { method: "POST", headers, body, signal })
      .then(async (response) => ({ status: response.status, answer: await response.json() }))
      .catch((error) => console.error(`${path}: ${error.message}`));
    if (!reply || reply.status >= 500) continue;
    if (reply.status === 200) return reply.answer;
    throw new Error(reply.answer.error.message);
  }
}

async function run({ task, token }) {
  // The handler stops if a renewal is refused, or if none is answered for a whole lease.
  const lost = new AbortController();
  const expiry = setTimeout(() => lost.abort(), lease * 1000);
  const renew = () => post(`/tasks/${task.id}/renew`, { token }).then(() => expiry.refresh(), () => lost.abort());
  const renewing = setInterval(renew, (lease * 1000) / 3);
  try {
    const result = await handlers[task.name](task.payload, lost.signal);
    await post(`/tasks/${task.id}/complete`, { token, result });
  } catch (thrown) {
    const error = { type: thrown.name, message: thrown.message, traceback: thrown.stack };
    await post(`/tasks/${task.id}/fail`, { token, error }).catch((refusal) => console.error(refusal.message));
  } finally {
    clearInterval(renewing);
    clearTimeout(expiry);
  }
}

for (;;) {
  const names = Object.keys(handlers);
  const { claims } = await post("/claims", { worker: `node:${process.pid}`, names, lease, wait: 20 });
  for (const claim of claims) await run(claim);
}
