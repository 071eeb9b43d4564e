// The chat. What a user or a model wrote goes into the page as text, never as markup.

const element = (id) => document.getElementById(id);
let history = [];
let running = null;

async function call(path, options = {}) {
  const key = element("key").value;
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) element("key-field").hidden = false;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `the server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

async function connect() {
  try {
    const [model] = (await (await call("v1/models")).json()).data;
    element("model").textContent = `${model.id} · context of ${model.max_model_len} tokens`;
    const tokenizer = await (await call("tokenizer_info")).json();
    element("raw").checked = element("raw").disabled = !tokenizer.chat_template;
  } catch (error) {
    element("model").textContent = error.status === 401 ? "enter the server's API key" : error.message;
    if (!error.status || error.status >= 500) setTimeout(connect, 1000);
  }
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the stream broke off.");
    const frames = (unfinished + value).split("\n\n");
    unfinished = frames.pop();
    for (const frame of frames) {
      const data = frame.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function add(parent, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement("div"), { className, textContent: text }));
}

function keepingEndInView(change) {
  const turns = element("turns");
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

function request(text, raw, signal) {
  const number = (id) => (element(id).value === "" ? null : Number(element(id).value));
  const system = element("system").value;
  const opening = system ? [{ role: "system", content: system }] : [];
  const body = {
    ...(raw ? { prompt: text } : { messages: [...opening, ...history, { role: "user", content: text }] }),
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    stream: true,
    stream_options: { include_usage: true },
  };
  return call(raw ? "v1/completions" : "v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
}

function summary(usage, sent, first, cutOff) {
  const tokens = usage.completion_tokens;
  const rate = ((tokens - 1) * 1000) / Math.max(performance.now() - first, 1);
  return [
    `${tokens} tokens${cutOff ? " (the limit)" : ""}`,
    `${rate.toFixed(0)} a second`,
    `first after ${(first - sent).toFixed(0)} ms`,
    `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`,
  ].join(" · ");
}

async function answer(text, signal) {
  const raw = element("raw").checked;
  add(element("turns"), "turn user", text).scrollIntoView();
  const turn = add(element("turns"), "turn assistant");
  const [reasoning, content, note] = ["reasoning", "content", "note"].map((name) => add(turn, name));
  const sent = performance.now();
  let first, cutOff;
  try {
    for await (const { choices: [choice], usage } of chunks(await request(text, raw, signal))) {
      first ??= performance.now();
      cutOff ||= choice?.finish_reason === "length";
      keepingEndInView(() => {
        if (choice?.delta?.reasoning) reasoning.append(choice.delta.reasoning);
        content.append(choice?.text ?? choice?.delta.content ?? "");
        if (usage) note.textContent = summary(usage, sent, first, cutOff);
      });
    }
  } catch (error) {
    turn.classList.toggle("failed", !signal.aborted);
    keepingEndInView(() => (note.textContent = signal.aborted ? "stopped" : error.message));
  }
  if (!raw && content.textContent && turn.isConnected) {
    history.push({ role: "user", content: text }, { role: "assistant", content: content.textContent });
  }
}

element("composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const text = element("message").value;
  if (!text.trim()) return;
  element("message").value = "";
  element("send").textContent = "Stop";
  running = new AbortController();
  await answer(text, running.signal);
  running = null;
  element("send").textContent = "Send";
});

element("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) element("composer").requestSubmit();
});

element("clear").addEventListener("click", () => {
  running?.abort();
  history = [];
  element("turns").replaceChildren();
});

element("key").addEventListener("change", connect);
connect();
