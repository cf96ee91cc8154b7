// Fetches this page again and changes only what differs, so that scrolling, selections and open lists survive.
const connection = document.getElementById("connection");

function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeName !== fresh.nodeName || !shown.attributes) return shown.replaceWith(fresh);
  for (const { name } of [...shown.attributes]) if (name !== "open" && !fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  const before = [...shown.childNodes], after = [...fresh.childNodes];
  after.forEach((node, at) => (before[at] ? patch(before[at], node) : shown.append(node)));
  before.slice(after.length).forEach((node) => node.remove());
}

// Returns what went wrong, if anything.
async function refresh() {
  let response, text;
  try {
    response = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
    text = await response.text();
  } catch {
    return "The service is not answering. `memwatch report` still shows each run.";
  }
  if (!response.ok) return text;
  const fresh = new DOMParser().parseFromString(text, "text/html");
  document.title = fresh.title;
  patch(document.querySelector("main"), fresh.querySelector("main"));
}

async function poll() {
  const began = performance.now();
  if (!document.hidden) {
    const trouble = await refresh(), state = trouble ? `Not live. ${trouble}` : "updates live";
    if (connection.textContent !== state) connection.textContent = state;
    connection.className = trouble ? "lost" : "";
  }
  // A large run is asked for less often: the service shares its node with the job.
  setTimeout(poll, Math.min(30000, Math.max(2000, 20 * (performance.now() - began))));
}

setTimeout(poll, 2000);
