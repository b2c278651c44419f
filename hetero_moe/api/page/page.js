// Whatever comes from the model, the server or the user is set as textContent, and so is never read as HTML.
const $ = (id) => document.getElementById(id);
const number = (value, digits = 0) =>
  value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
const gigabytes = (bytes) => `${number(bytes / 1e9, 2)} GB`;
// `fetch` refuses an address that has a password in it, as the page's own may.
const address = (path) => new URL(path, location.origin + location.pathname);

function say(id, text, isBad = false) {
  $(id).textContent = text;
  $(id).classList.toggle("bad", isBad);
}

function gauge(id, value, most, unit, digits = 0) {
  $(id).value = value && most ? value / most : 0;
  const of = most ? ` of ${number(most, digits)}` : "";
  say(`${id}-text`, value == null ? "none yet" : `${number(value, digits)}${of} ${unit}`);
}

function drawHeat(uses) {
  $("experts").hidden = !uses.length;
  if (!uses.length) return;
  const canvas = $("heat");
  [canvas.width, canvas.height] = [uses[0].length, uses.length];
  canvas.style.height = `${Math.min(240, 8 * uses.length)}px`;
  const pen = canvas.getContext("2d");
  uses.forEach((counts, layer) => {
    const mean = counts.reduce((sum, count) => sum + count) / counts.length || 1;
    counts.forEach((count, expert) => {
      pen.fillStyle = `rgb(47 127 209 / ${0.05 + 0.95 * Math.min(1, count / mean / 3)})`;
      pen.fillRect(expert, layer, 1, 1);
    });
  });
  say("legend", `${uses.length} layers down, ${uses[0].length} experts across. Full colour is three times a fair share.`);
}

function showPaging(paging) {
  $("paging").hidden = !paging;
  if (!paging) return;
  const inGigabytes = (bytes) => bytes && bytes / 1e9;
  gauge("disk", inGigabytes(paging.read_bytes_per_s), inGigabytes(paging.ceiling_bytes_per_s), "GB/s", 1);
  const hits = paging.hit_rate == null ? "" : `, and had ${number(100 * paging.hit_rate)}% of those lately needed`;
  say("hits", `Memory holds ${number(100 * paging.held_share)}% of the experts${hits}.`);
}

function show(status) {
  const { decode, prefill, kv_tokens: kv, memory } = status;
  say("model", status.model);
  say("state", status.fault ?? "Ready", Boolean(status.fault));
  gauge("decode", decode?.tokens_per_s, decode?.ceiling_tokens_per_s, "tokens/s", 1);
  gauge("prefill", prefill?.tokens_per_s, prefill?.ceiling_tokens_per_s, "tokens/s");
  gauge("reads", decode && decode.expert_bytes_per_s / 1e9, status.read_bytes_per_s / 1e9, "GB/s", 1);
  showPaging(status.paging);
  const verdict = decode?.summary ?? "each bar is the latest rate against this machine's ceiling";
  say("diagnosis", `${verdict[0].toUpperCase()}${verdict.slice(1)}.`, decode?.is_low ?? false);
  for (const id of ["held", "cached"]) gauge(id, kv[id], kv.held + kv.cached + kv.free, "tokens");
  const swapped = memory.swapped_bytes ? `, and ${gigabytes(memory.swapped_bytes)} swapped out` : "";
  const resident = `${gigabytes(memory.resident_bytes)} resident for ${gigabytes(memory.weights_bytes)} of weights`;
  say("memory", `${resident}${swapped}.`, Boolean(swapped));
  const prompts = status.prompts.map((each) => ` Reading a prompt: ${each.done} of ${each.tokens} tokens.`);
  const images = status.images.map((each) => ` Encoding an image: ${Math.round(100 * each.share_done)}%.`);
  say("queue", `${status.running} running, ${status.waiting} waiting.${[...prompts, ...images].join("")}`);
  drawHeat(status.expert_uses);
}

async function poll() {
  if (!document.hidden) {
    try {
      const reply = await fetch(address("status"));
      const body = await reply.json();
      if (reply.ok) show(body);
      else say("state", body.error.message, reply.status !== 503);
    } catch {
      say("state", "The server does not answer", true);
    }
  }
  setTimeout(poll, 1000);
}

async function* deltas(messages, signal) {
  const body = JSON.stringify({ messages, stream: true });
  const reply = await fetch(address("v1/chat/completions"), { method: "POST", body, signal });
  if (!reply.ok) throw new Error((await reply.json()).error.message);
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event.choices[0].delta;
    }
  }
}

function add(parent, className, textContent = "") {
  return parent.appendChild(Object.assign(document.createElement("div"), { className, textContent }));
}

let messages = [];
let running = null;

function attach(event, files) {
  for (const file of [...files].filter((each) => each.type.startsWith("image/"))) {
    event.preventDefault();
    const reader = new FileReader();
    reader.onload = () => $("images").append(Object.assign(new Image(), { src: reader.result, alt: file.name }));
    reader.readAsDataURL(file);
  }
}

async function send(text) {
  const history = messages;
  const images = [...$("images").children];
  const parts = images.map((each) => ({ type: "image_url", image_url: { url: each.src } }));
  const question = { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
  add($("turns"), "turn user", text).prepend(...images);
  const turn = add($("turns"), "turn assistant");
  const [reasoning, answer] = [add(turn, "reasoning"), add(turn, "answer")];
  running = new AbortController();
  $("send").textContent = "Stop";
  try {
    for await (const delta of deltas([...history, question], running.signal)) {
      reasoning.textContent += delta.reasoning_content ?? "";
      answer.textContent += delta.content ?? "";
      $("turns").scrollTop = $("turns").scrollHeight;
    }
  } catch (error) {
    if (error.name !== "AbortError") add(turn, "bad", error.message);
  }
  if (answer.textContent) history.push(question, { role: "assistant", content: answer.textContent });
  running = null;
  $("send").textContent = "Send";
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  if (running) return running.abort();
  if ($("words").value.trim() || $("images").children.length) send($("words").value);
  $("words").value = "";
};
$("words").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("ask").requestSubmit();
};
$("words").onpaste = (event) => attach(event, event.clipboardData.files);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => attach(event, event.dataTransfer.files);
$("images").onclick = (event) => event.target.matches("img") && event.target.remove();
$("clear").onclick = () => {
  running?.abort();
  messages = [];
  $("turns").replaceChildren();
  $("images").replaceChildren();
};
poll();
