// What the chat and the monitor share. The three scripts are served as one module, in which strings reach the
// document only as text nodes. Paths are relative, so that the page works behind a proxy's prefix.

const $ = (id) => document.getElementById(id);
const now = () => performance.now() / 1000;
const whole = (number) => Math.round(number).toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function onSubmit(id, action) {
  $(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

// Throws the daemon's own message for a refusal, with its `status`. A header's value is a string of bytes.
async function request(path, key, { body, signal } = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  const message = answer.error?.message ?? `the server answered ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

// ---- The API key. It is kept nowhere but here, so it ends with the page.

let apiKey = "";
const lacksKey = () => !$("key-form").hidden;

async function requestWithKey(path, options) {
  const sent = apiKey;
  try {
    return await request(path, sent, options);
  } catch (error) {
    if (error.status === 401 && sent === apiKey) {
      $("key-note").textContent = sent ? "That key is not valid." : "";
      $("key-form").hidden = false;
      $("key").focus();
    }
    throw error;
  }
}

onSubmit("key-form", () => {
  apiKey = $("key").value.trim();
  $("key-form").reset();
  $("key-form").hidden = true;
  $("prompt").focus();
});
