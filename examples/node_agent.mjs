// An agent with no SDK and no npm packages, as docs/reference/no-sdk.md describes.
// Needs Node 18 or later.
//
// With `agent-reach serve` running (set AGENT_REACH_REGISTRY if it is not on its usual port):
//
//     node examples/node_agent.mjs
//     curl -s 127.0.0.1:8701/v1/tasks -d '{"tags": ["count_words"], "payload": {"text": "to be or not to be"}}'

import { createHash, randomUUID, timingSafeEqual } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";

const REGISTRY = process.env.AGENT_REACH_REGISTRY ?? "http://127.0.0.1:8700";
const TOKEN = process.env.AGENT_REACH_TOKEN;
const AGENT_ID = "node-counter";
const MAX_CONCURRENCY = 16;
const KEEP_ANSWER_MS = 15 * 60 * 1000;

const instanceId = randomUUID();
const authToken = randomUUID();
const answers = new Map(); // by Idempotency-Key; each is a promise, so a repeat can join running work
const leaving = new AbortController();
let running = 0;

const skill = {
  skill_id: "count_words",
  description: "Count the words of a text, and find the commonest.",
  input_schema: { type: "object", properties: { text: { type: "string" } }, required: ["text"] },
  output_schema: { type: "object", required: ["words", "commonest"] },
};

async function countWords({ text }) {
  const words = text.toLowerCase().match(/[\p{L}\p{N}']+/gu);
  if (!words) return { status: "rejected", reason: "the text has no words" };
  const counts = new Map();
  for (const word of words) counts.set(word, (counts.get(word) ?? 0) + 1);
  const [[commonest]] = [...counts].sort((a, b) => b[1] - a[1]);
  return { status: "done", output: { words: words.length, commonest } };
}

// Answering hops

async function run(key, hop) {
  console.log(`running ${key}`);
  running += 1;
  try {
    return await countWords(hop.payload);
  } catch (error) {
    return { status: "failed", error: { code: "handler_error", detail: `${error}` }, retryable: true };
  } finally {
    running -= 1;
    setTimeout(() => answers.delete(key), KEEP_ANSWER_MS).unref();
  }
}

function isFromRouter(request) {
  const hash = (text) => createHash("sha256").update(text).digest();
  return timingSafeEqual(hash(request.headers.authorization ?? ""), hash(`Bearer ${authToken}`));
}

async function answer(request) {
  if (!isFromRouter(request)) return [401];
  const key = request.headers["idempotency-key"];
  const hop = await json(request).catch(() => null);
  if (!key || !hop) return [400];
  if (!answers.has(key)) {
    if (leaving.signal.aborted || running >= MAX_CONCURRENCY) return [503];
    answers.set(key, run(key, hop));
  }
  return [200, await answers.get(key)];
}

const server = createServer(async (request, response) => {
  const [status, body] = await answer(request);
  response.writeHead(status, { "Content-Type": "application/json" }).end(JSON.stringify(body));
});

// Staying in the registry

async function tellRegistry(method, path, body) {
  const response = await fetch(`${REGISTRY}/v1/${path}`, {
    method,
    headers: { "Content-Type": "application/json", ...(TOKEN && { Authorization: `Bearer ${TOKEN}` }) },
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(5000),
  });
  return { status: response.status, text: await response.text() };
}

async function register() {
  const { status, text } = await tellRegistry("POST", "agents", {
    agent_id: AGENT_ID,
    skills: [skill],
    runtime: {
      endpoint: `http://127.0.0.1:${server.address().port}/execute`,
      instance_id: instanceId,
      auth_token: authToken,
      max_concurrency: MAX_CONCURRENCY,
    },
  });
  if (status !== 201) throw new Error(`the registry answered ${status}: ${text}`);
  console.log(`registered as ${instanceId}`);
  return JSON.parse(text);
}

async function beat() {
  const { status } = await tellRegistry("POST", `instances/${instanceId}/heartbeat`, {
    agent_id: AGENT_ID,
    timestamp: Date.now() / 1000,
    load_level: running / MAX_CONCURRENCY,
  });
  if (status === 404) await register();
}

function complain(error) {
  console.error(`${REGISTRY}: ${error.cause?.message ?? error.message}`);
}

// From start to stop

for (const signal of ["SIGTERM", "SIGINT"]) process.once(signal, () => leaving.abort());
await once(server.listen(0, "127.0.0.1"), "listening");
const { ttl_sec } = await register().catch((error) => {
  complain(error);
  process.exit(1);
});

const intervalMs = Math.min(5, ttl_sec / 3) * 1000;
while (true) {
  const jittered = intervalMs * (0.7 + 0.6 * Math.random());
  await sleep(jittered, null, { signal: leaving.signal }).catch(() => {});
  if (leaving.signal.aborted) break;
  await beat().catch(complain);
}

await tellRegistry("DELETE", `instances/${instanceId}`).catch(complain);
server.close(); // the process ends once the open hops have been answered
console.log("left");
