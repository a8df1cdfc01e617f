
// ---- The chat

const PAUSE_S = 1.5; // a longer gap between two tokens is marked in the answer
const PAINT_MS = 60;
const MAX_IMAGE_BYTES = 20 << 20; // in base64 that still fits a request's body

let messages = [];
let attachments = []; // data: URLs
let running = null; // the AbortController of the answer under way

const picture = (url) => Object.assign(new Image(), { src: url, alt: "Attached image" });

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the connection ended before the answer did");
    const events = (pending + value).split("\n\n");
    pending = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      if (event.startsWith("data: ")) yield JSON.parse(event.slice("data: ".length));
    }
  }
}

// Text arrives far more often than it can be laid out, so it waits in `unpainted`.
class Answer {
  message = { role: "assistant", content: "", reasoning_content: "" };
  parts = { reasoning_content: element("div", "text reasoning"), content: element("div", "text content") };
  unpainted = { reasoning_content: "", content: "" };
  thoughts = element("details", "", element("summary", "", "Reasoning"), this.parts.reasoning_content);
  rate = element("p", "note rate");
  view = element("div", "assistant", this.thoughts, this.parts.content, this.rate);
  asked = now();
  first = null; // {at, tokens}, like `last`
  last = null;
  paused = 0;
  ending = "";

  take({ error, usage, choices }) {
    if (error) throw new Error(error.message);
    if (usage?.completion_tokens > (this.last?.tokens ?? 0)) this.count(usage.completion_tokens);
    if (choices[0]?.finish_reason === "length") this.ending = "cut off at the token limit";
    for (const name in this.parts) {
      const text = choices[0]?.delta[name] ?? "";
      this.message[name] += text;
      this.unpainted[name] += text;
    }
  }

  count(tokens) {
    const gap = this.silence();
    if (gap) {
      this.paint();
      const mark = element("span", "pause");
      mark.dataset.label = `paused ${gap.toFixed(1)} s`; // the style shows it, so that it is not copied
      this.parts[this.message.content ? "content" : "reasoning_content"].append(mark);
      this.paused += gap;
    }
    this.last = { at: now(), tokens };
    this.first ??= this.last;
  }

  // A browser holds back a tab that is not shown, which is no pause of the daemon's.
  silence() {
    const gap = this.last && !document.hidden ? now() - this.last.at : 0;
    return gap > PAUSE_S ? gap : 0;
  }

  describe() {
    const { first, last } = this;
    if (!last) return this.ending || "waiting for the first token";
    const seconds = last.at - first.at - this.paused;
    return [
      counted(last.tokens, "token"),
      seconds > 0.05 && `${whole((last.tokens - first.tokens) / seconds)} tokens/s`,
      `first after ${(first.at - this.asked).toFixed(2)} s`,
      running && this.silence() && `paused for ${this.silence().toFixed(0)} s`,
      this.ending,
    ].filter(Boolean).join(" · ");
  }

  paint(...more) {
    const turns = $("turns");
    const follows = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
    for (const name in this.parts) {
      if (this.unpainted[name]) this.parts[name].append(this.unpainted[name]);
      this.unpainted[name] = "";
    }
    if (this.thoughts.hidden) this.thoughts.open = true;
    this.thoughts.hidden = !this.message.reasoning_content;
    this.rate.textContent = this.describe();
    this.view.append(...more);
    if (follows) turns.scrollTop = turns.scrollHeight;
  }
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
}

// Returns the failure, if there was one.
async function stream(answer, conversation) {
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const body = { messages: conversation, stream: true, stream_options };
  const painter = setInterval(() => answer.paint(), PAINT_MS);
  setRunning(new AbortController());
  const { signal } = running;
  try {
    for await (const event of eventsOf(await requestWithKey("v1/chat/completions", { body, signal })))
      answer.take(event);
    return null;
  } catch (error) {
    answer.ending = signal.aborted ? "stopped" : "failed";
    return signal.aborted ? null : error;
  } finally {
    clearInterval(painter);
    setRunning(null);
  }
}

async function send() {
  const text = $("prompt").value, images = attachments, history = messages;
  if (running || (!text.trim() && images.length === 0)) return;
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  const question = { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
  const answer = new Answer();
  answer.thoughts.hidden = true;
  $("turns").append(element("div", "user", ...images.map(picture), element("div", "text", text)), answer.view);
  $("turns").scrollTop = $("turns").scrollHeight;
  $("prompt").value = "";
  setAttachments([]);

  const failure = await stream(answer, [...history, question]);
  answer.paint(failure ? element("p", "error", failure.message) : "");
  // A question without an answer is no part of the conversation. If it failed, it is offered again.
  if (answer.last) {
    history.push(question, answer.message);
  } else if (failure && !$("prompt").value && attachments.length === 0) {
    $("prompt").value = text;
    setAttachments(images);
  }
}

function setAttachments(urls) {
  attachments = urls;
  $("ask-note").textContent = "";
  $("attachments").replaceChildren(...urls.map((url, index) => {
    const onclick = () => setAttachments(urls.filter((_, other) => other !== index));
    return Object.assign(element("button", "", picture(url)), { type: "button", title: "Remove", onclick });
  }));
}

function attach(files) {
  for (const file of files) {
    const refuse = (reason) => ($("ask-note").textContent = `${file.name} ${reason}.`);
    const reader = new FileReader();
    reader.onload = () => setAttachments([...attachments, reader.result]);
    reader.onerror = () => refuse("cannot be read");
    if (!file.type.startsWith("image/")) refuse("is not an image");
    else if (file.size > MAX_IMAGE_BYTES) refuse(`is larger than ${MAX_IMAGE_BYTES >> 20} MiB`);
    else reader.readAsDataURL(file);
  }
}

onSubmit("ask", send);
$("stop").onclick = () => running?.abort();
$("clear").onclick = () => {
  running?.abort();
  messages = [];
  $("turns").replaceChildren();
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
$("prompt").onpaste = (event) => {
  if (!$("attach").hidden) attach(event.clipboardData.files);
};
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach($("files").files);
  $("files").value = "";
};
