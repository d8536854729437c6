const POLL_MS = 1000, PATIENCE_MS = 5000, GIVE_UP_MS = 30000;
// Relative to the address in the browser, so that the page works behind a proxy.
const here = location.origin + location.pathname.replace(/\/$/, "");
let shown = {}, drawn = { layout: "", views: [] }, isListening = false;

// Only what differs is changed, since a node that is replaced loses its scroll position, focus and selection.
function patch(old, fresh) {
  if (!old.tagName) {
    const { anchorNode, focusNode, isCollapsed } = getSelection();
    const isSelected = !isCollapsed && (old === anchorNode || old === focusNode);
    if (old.data !== fresh.data && (!isSelected || shown.is_over)) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  patchChildren(old, fresh);
}

function patchChildren(old, fresh) {
  const unmatched = byIdentity(old);
  const pairs = [...byIdentity(fresh)].map(([identity, node]) => {
    const match = unmatched.get(identity);
    unmatched.delete(identity);
    return [match, node];
  });
  for (const node of unmatched.values()) node.remove();
  pairs.forEach(([match, node], place) => {
    if (match) patch(match, node);
    if (old.childNodes[place] !== (match ?? node)) old.insertBefore(match ?? node, old.childNodes[place] ?? null);
  });
}

function byIdentity(parent) {
  const counts = new Map();
  return new Map([...parent.childNodes].map((node) => {
    const name = `${node.nodeName} ${node.dataset?.key ?? ""}`;
    counts.set(name, (counts.get(name) ?? 0) + 1);
    return [`${counts.get(name)} ${name}`, node];
  }));
}

function parsed(html) {
  return Object.assign(document.createElement("template"), { innerHTML: html }).content;
}

async function show(state) {
  // A poll's answer may be overtaken by the news of a start or an end.
  if (shown.run_id && (!state.run_id || (state.run_id === shown.run_id && shown.is_over && !state.is_over))) return;
  shown = state;
  for (const [id, html] of Object.entries(state.parts)) {
    const fresh = parsed(html);
    makeSortable(fresh);
    patchChildren(document.getElementById(id), fresh);
  }
  document.title = state.is_over ? "gpuflow: finished" : "gpuflow";
  if (state.charts && state.layout !== drawn.layout) {
    const memory = document.getElementById("memory");
    memory.style.minHeight = `${memory.offsetHeight}px`;
    for (const view of drawn.views) view.remove();
    memory.replaceChildren(parsed(state.charts.html));
    drawn = { layout: state.layout, views: await draw(state.charts.figures) };
    memory.style.minHeight = "";
  }
  if (shown.layout !== drawn.layout) return;
  for (const view of drawn.views) {
    const columns = shown.series[view.el.parentElement.id.replace("memory-", "")];
    view.model.renderers[0].data_source.data = Object.fromEntries(
      Object.entries(columns).map(([name, values]) => [name, values.map((value) => value ?? NaN)])
    );
  }
}

function alertTo(trouble) {
  for (const banner of document.querySelectorAll(".alerts p")) banner.hidden = shown.is_over || banner.id !== trouble;
}

async function poll() {
  const impatience = setTimeout(alertTo, PATIENCE_MS, "hung");
  let state = null, trouble = null;
  try {
    const reply = await fetch(`${here}/state?layout=${drawn.layout}`, { signal: AbortSignal.timeout(GIVE_UP_MS) });
    if (reply.ok) state = await reply.json();
    else trouble = { 403: "refused", 504: "hung" }[reply.status] ?? "unreachable";
  } catch (error) {
    trouble = error.name === "TimeoutError" ? "hung" : "unreachable";
  }
  clearTimeout(impatience);
  if (state) await show(state);
  alertTo(trouble);
  return trouble;
}

async function follow(first) {
  await show(first);
  const news = new WebSocket(`${here.replace(/^http/, "ws")}/news`);
  news.onmessage = (message) => show(JSON.parse(message.data)).then(() => alertTo(null));
  // A poll after the socket has opened covers whatever happened before.
  let mustPoll = false;
  news.onopen = () => { isListening = mustPoll = true; };
  document.body.dataset.drawn = "true";
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    const isSettled = shown.is_over && isListening && !mustPoll && shown.layout === drawn.layout;
    if (document.hidden || isSettled) continue;
    mustPoll = false;
    if ((await poll()) === "unreachable" && shown.is_over) return;
  }
}
