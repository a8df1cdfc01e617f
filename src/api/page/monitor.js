
// ---- The monitor: /status, twice a second

const POLL_MS = 500;
const POLL_TIMEOUT_MS = 3000;
const CHART_S = 60;

let latest = null; // {at, status}
let rates = []; // {from, to, rate}: generated tokens a second, between two answers of one process

function drawChart() {
  const { width, height } = $("chart").viewBox.baseVal;
  const start = now() - CHART_S;
  rates = rates.filter(({ to }) => to > start);
  const peak = Math.max(0, ...rates.map(({ rate }) => rate));
  const x = (time) => ((time - start) / CHART_S) * width;
  const y = (rate) => height * (1 - rate / (peak || 1));
  const bars = rates.map(({ from, to, rate }) => [x(from), y(0), x(from), y(rate), x(to), y(rate), x(to), y(0)]);
  $("curve").setAttribute("points", bars.join(" "));
  $("window").textContent = `last ${CHART_S} s`;
  $("peak").textContent = `peak ${whole(peak)}`;
}

function showThroughput(status, at) {
  const isSameProcess = latest?.status.pid === status.pid && latest.status.started === status.started;
  const rate = isSameProcess ? (status.tokens.generated - latest.status.tokens.generated) / (at - latest.at) : 0;
  if (isSameProcess) rates.push({ from: latest.at, to: at, rate });
  $("throughput").textContent = `${whole(rate)} tokens/s`;
}

function showLoad({ running, waiting, kv_cache_usage, prefix_hits, prefix_queries }) {
  $("requests").textContent = `${counted(running, "request")} running, ${whole(waiting)} waiting`;
  $("cache").value = kv_cache_usage;
  $("cache-share").textContent = `${(100 * kv_cache_usage).toFixed(1)}% in use`;
  $("cache-hits").textContent = `${whole(prefix_hits)} of ${counted(prefix_queries, "prompt token")} found in it`;
}

function showRanks(ranks) {
  $("ranks").replaceChildren(...ranks.map((rank, index) => {
    const steps = `${whole(rank.steps_finished)} / ${whole(rank.steps_begun)}`;
    const collectives = `${whole(rank.collectives_left)} / ${whole(rank.collectives_entered)}`;
    const device = rank.host === undefined ? rank.device : `${rank.device}, host ${rank.host}`;
    return element("tr", "", ...[index, device, steps, collectives].map((text) => element("td", "", text)));
  }));
  if (ranks.length > 0 && $("rank").length !== ranks.length)
    $("rank").replaceChildren(...ranks.map((_, index) => new Option(`Rank ${index}`, index)));
}

// Only when they change, so that a message can be selected and copied.
function showIncidents(incidents) {
  if (JSON.stringify(incidents) === JSON.stringify(latest?.status.incidents)) return;
  $("incidents").replaceChildren(...incidents.map(({ time, cause, rank, message }) =>
    element("li", "",
      element("b", "", rank === null ? cause : `${cause}, rank ${rank}`),
      ` ${new Date(time).toLocaleString()}`,
      element("p", "note", message))));
}

function showState(state, isHealthy) {
  if ($("state").textContent !== state) $("state").textContent = state;
  $("state").classList.toggle("healthy", isHealthy);
}

function show(status) {
  const at = now();
  $("model").textContent = status.model;
  showState(status.state, status.healthy);
  showThroughput(status, at);
  showLoad(status.load);
  showRanks(status.ranks);
  showIncidents(status.incidents);
  $("restarts").textContent = counted(status.restarts, "restart");
  $("attach").hidden = !status.takes_images;
  $("drills").hidden = !status.takes_drills;
  latest = { at, status };
}

async function fetchStatus() {
  try {
    const signal = AbortSignal.timeout(POLL_TIMEOUT_MS);
    return lacksKey() ? null : await (await requestWithKey("status", { signal })).json();
  } catch {
    return null;
  }
}

async function poll() {
  const status = await fetchStatus();
  setTimeout(poll, POLL_MS);
  if (status) show(status);
  else showState(lacksKey() ? "needs a key" : "not answering", false);
  $("monitor").classList.toggle("stale", !status);
  drawChart();
}

onSubmit("drill-form", async () => {
  const warning = "This tpd does not keep requests across a restart. The drill will end every answer, and " +
    "without systemd tpd will stay down. Run it?";
  if (!latest.status.keeps_requests && !confirm(warning)) return;
  const body = { fault: $("fault").value, rank: Number($("rank").value) };
  let note = `Started on rank ${body.rank} at ${new Date().toLocaleTimeString()}.`;
  try {
    await request("admin/drill", $("admin-key").value.trim(), { body });
  } catch (error) {
    note = element("span", "error", error.status === 401 ? "That admin key is not valid." : error.message);
  }
  $("drill-note").replaceChildren(note);
});

poll();
