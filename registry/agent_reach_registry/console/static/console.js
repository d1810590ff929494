// Live updates: fetch the page again, and patch what differs. Elements that stay are never replaced,
// so focus, open details, scroll positions and typed text stay too. No JSON is parsed here.

const main = document.getElementById("main");
const live = document.getElementById("live");
const stale = document.getElementById("stale");
const notice = document.getElementById("notice");

const TIMEOUT_MS = 20_000;
const NOTICE_MS = 6_000;

let paused = false;
let acting = false; // an action is on its way
let generation = 0; // grows with each action, so that a page fetched before it is thrown away
let noticeTimer;

const isElement = (node) => node?.nodeType === Node.ELEMENT_NODE;
const keyOf = (element) => `${element.nodeName} ${element.getAttribute("id") ?? element.classList[0]}`;

function isInUse(element) {
  const fields = element.querySelectorAll("textarea, input:not([type])");
  return (
    (element !== document.activeElement && element.contains(document.activeElement)) ||
    [...fields].some((field) => field.value !== field.defaultValue)
  );
}

function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  const isOurs = (name) => !(name === "open" && old.nodeName === "DETAILS");
  for (const name of old.getAttributeNames().filter(isOurs)) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (isOurs(name) && old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
}

function patchChildren(old, fresh) {
  const spare = Map.groupBy(old.children, keyOf);
  const wanted = [...fresh.childNodes].map((node) => {
    const twin = isElement(node) && spare.get(keyOf(node))?.shift();
    if (twin) patch(twin, node);
    return twin || node;
  });

  // What has gone from the page lingers, marked, while somebody is using it.
  const lingering = new Set();
  for (const element of [...spare.values()].flat()) {
    if (element.matches(".problem")) lingering.add(element);
    else if (element.matches("article, tr") && isInUse(element)) {
      element.dataset.gone = "";
      lingering.add(element);
    } else element.remove();
  }

  let cursor = old.firstChild;
  const passOver = (dropsText) => {
    while (lingering.has(cursor) || (dropsText && cursor && !isElement(cursor))) {
      const passed = cursor;
      cursor = cursor.nextSibling;
      if (!isElement(passed)) passed.remove();
    }
  };
  for (const node of wanted) {
    passOver(isElement(node));
    if (!isElement(node) && cursor?.nodeType === node.nodeType) {
      if (cursor.data !== node.data) cursor.data = node.data;
      cursor = cursor.nextSibling;
    } else if (node === cursor || node.contains(document.activeElement)) {
      cursor = node.nextSibling; // moving it would take its focus, so the others move round it
    } else old.insertBefore(node, cursor);
  }
  passOver(true);
}

async function load(url, options) {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const response = await fetch(url, { signal, headers: { Accept: "text/html" }, ...options });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const isThisPage = new URL(response.url).pathname === location.pathname;
  const problem = page.querySelector("[role=alert]")?.textContent ?? `HTTP ${response.status}.`;
  return { response, page, isThisPage, problem };
}

function show(page) {
  document.title = page.title;
  patch(main, page.getElementById("main"));
}

function showStatus(problem = "") {
  stale.textContent = problem && `Not up to date. ${problem}`;
  live.hidden = !main.dataset.refreshSec;
  live.dataset.status = paused ? "paused" : problem ? "stale" : "live";
  live.textContent = paused ? "Paused" : problem ? "Retrying" : "Live";
}

function announce(text) {
  notice.textContent = text;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => notice.replaceChildren(), NOTICE_MS);
}

async function refresh() {
  const began = generation;
  try {
    const { response, page, isThisPage, problem } = await load(location.href);
    if (began !== generation) return;
    if (!isThisPage) {
      // The sign-in has ended. What was typed is left in sight, to be copied.
      if (isInUse(main)) showStatus("Your sign-in has ended; load the page again.");
      else location.reload();
    } else if (response.ok) {
      show(page);
      showStatus();
    } else showStatus(main.querySelector("#error") ? "" : problem);
  } catch {
    showStatus("The registry is not answering.");
  }
}

async function keepFresh() {
  while (main.dataset.refreshSec) {
    await new Promise((wake) => setTimeout(wake, main.dataset.refreshSec * 1000));
    if (!paused && !acting && !document.hidden) await refresh();
  }
}

// An action is sent from here, so that a refusal shows beside its form and nothing typed is lost.
async function act(form, button) {
  const url = button?.getAttribute("formaction") ?? form.getAttribute("action");
  const body = new URLSearchParams(new FormData(form, button));
  const complain = (text) => {
    const problem = Object.assign(document.createElement("p"), { className: "problem", role: "alert" });
    problem.textContent = text;
    form.append(problem);
  };
  form.querySelector(".problem")?.remove();
  try {
    const { response, page, isThisPage, problem } = await load(url, { method: "POST", body });
    if (!response.redirected) return complain(problem);
    if (!isThisPage || !response.ok) return location.assign(response.url);
    form.reset();
    main.focus({ preventScroll: true });
    show(page);
    announce(page.getElementById("notice").textContent);
  } catch {
    complain("The registry did not answer. Check whether this was done before you try again.");
  }
}

document.addEventListener("submit", async (event) => {
  const { target: form, submitter: button } = event;
  if (!form.hasAttribute("data-in-place")) return;
  event.preventDefault();
  if (acting || (button?.dataset.confirm && !confirm(button.dataset.confirm))) return;
  acting = true;
  generation += 1;
  document.body.ariaBusy = "true";
  await act(form, button);
  document.body.ariaBusy = null;
  acting = false;
  if (button?.isConnected) button.focus({ preventScroll: true });
});

live.addEventListener("click", () => {
  paused = !paused;
  showStatus();
});

const address = new URL(location);
if (address.searchParams.has("done")) {
  address.searchParams.delete("done");
  history.replaceState(null, "", address);
  announce(notice.textContent);
}
showStatus();
keepFresh();
