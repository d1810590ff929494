// Live updates: fetch the page again, and patch what differs. Elements that stay are never replaced,
// so focus, open details, scroll positions and typed text stay too. No JSON is parsed here.
//
// A click must decide only what was read. A card is an article or a row with an action form in it.
// One that has gone leaves its outline in place, and the page scrolls so that the one at the pointer
// stays there. A button that is new or has moved all the same takes no click for a moment.

const main = document.getElementById("main");
const live = document.getElementById("live");
const stale = document.getElementById("stale");
const notice = document.getElementById("notice");

const TIMEOUT_MS = 20_000;
const NOTICE_MS = 6_000;
const AFTER_UPDATE_MS = 1_500; // to notice a change, and hold back a click that was on its way
const AFTER_ACTION_MS = 2_000; // longer than the slowest double click
const GONE_MS = 30_000;
const MAX_GONE = 100;
const STILL_PX = 6; // a smaller move cannot put one button in another's place
const NEAR_PX = 24; // more than the gap between two cards

const CARD = "article, tr";
const FORM = "form[data-in-place]";
const TICK = "[name=ticked]";

let paused = false;
let generation = 0; // grows with each action, so that a page fetched before it is thrown away
let noticeTimer;
let pointerY = null; // in the viewport; null while the pointer is outside it
const sending = new Set(); // the cards, and the forms outside any, whose action is on its way
const signedOut = new WeakSet(); // the forms that have met the end of the sign-in
const settling = new Map(); // the forms that take no click yet, each with its timer

const isElement = (node) => node?.nodeType === Node.ELEMENT_NODE;
const isCard = (element) => element.matches(CARD) && element.querySelector(FORM);
const cardOf = (form) => form.closest(CARD) ?? form;
const formsOf = (element) => (element.matches(FORM) ? [element] : [...element.querySelectorAll(FORM)]);
// Rows stay as they are while some are ticked.
const isPaused = () => paused || main.querySelector(`${TICK}:checked:not([data-gone] *)`) !== null;
const isInView = ({ top, bottom }) => bottom > 0 && top < innerHeight;

// Patching

function keyOf(element) {
  const hold = element.matches(CARD) && element.querySelector("[name=hold_id]")?.value;
  return `${element.nodeName} ${element.getAttribute("id") ?? element.classList[0]} ${hold}`;
}

function isEdited(field) {
  if (field.matches("select")) {
    return field.selectedIndex !== Math.max([...field.options].findIndex((each) => each.defaultSelected), 0);
  }
  const isBox = field.matches("[type=checkbox], [type=radio]");
  return isBox ? field.checked !== field.defaultChecked : field.value !== field.defaultValue;
}

function isInUse(element) {
  return (
    (element !== document.activeElement && element.contains(document.activeElement)) ||
    [...element.querySelectorAll("textarea, input, select")].some(isEdited)
  );
}

function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  const isOurs = (name) => name !== "data-changed" && !(name === "open" && old.nodeName === "DETAILS");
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

  const lingering = new Set();
  for (const element of [...spare.values()].flat()) {
    if (element.matches(".problem") || markGone(element)) lingering.add(element);
    else element.remove();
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

// For an element that is no longer on the page. Says whether it should linger.
function markGone(element) {
  const gone = [element, ...element.querySelectorAll(CARD)].filter(
    (each) => isCard(each) || (each === element && each.matches(CARD) && isInUse(each)),
  );
  for (const each of gone) {
    each.dataset.gone ??= "No longer listed: it was decided elsewhere, or newer ones took its place.";
    each.dataset.goneAt ??= Date.now();
  }
  return gone.length > 0;
}

function removeGone() {
  const gone = [...main.querySelectorAll("[data-gone]")];
  const isAiming = formAtPointer();
  const spent = gone.filter(
    (card) =>
      (Date.now() - card.dataset.goneAt > GONE_MS || gone.length > MAX_GONE) &&
      !isInUse(card) &&
      !(isAiming && isInView(card.getBoundingClientRect())),
  );
  for (const card of spent) card.remove();
}

// Keeping still

function formAtPointer() {
  if (pointerY === null) return undefined;
  const distance = (element) => {
    const { top, bottom } = element.getBoundingClientRect();
    return Math.max(top - pointerY, pointerY - bottom, 0);
  };
  return formsOf(main)
    .map((form) => ({ form, toCard: distance(cardOf(form)), toForm: distance(form) }))
    .filter(({ toCard }) => toCard <= NEAR_PX)
    .sort((a, b) => a.toCard - b.toCard || a.toForm - b.toForm)[0]?.form;
}

function formInFocus() {
  const form = document.activeElement.closest(CARD)?.querySelector(FORM);
  return form && isInView(form.getBoundingClientRect()) ? form : undefined;
}

// Where the page is too short to scroll that far, it gets room above or below.
function scrollBack(element, top) {
  const { style } = document.body;
  const offBy = () => element.getBoundingClientRect().top - top;
  if (element && Math.abs(offBy()) < 1) return;
  style.removeProperty("--room-above");
  style.removeProperty("min-height");
  if (!element) return;
  const wanted = offBy() + scrollY;
  if (wanted < 0) style.setProperty("--room-above", `${-wanted}px`);
  else style.minHeight = `${Math.ceil(wanted) + innerHeight}px`;
  scrollTo(scrollX, Math.max(wanted, 0));
}

// What a card says, without what changes as time goes by.
function wordsOf(node) {
  if (!isElement(node)) return node.data.trim();
  return node.matches("time, .problem, [data-volatile]") ? "" : [...node.childNodes].map(wordsOf).join("");
}

// What a form would do. Its `csrf`, and the `task_id` for a retry, are made afresh for each page.
function meaningOf(form) {
  const parts = form.querySelectorAll("button, [type=hidden]:not([name=csrf], [name=task_id])");
  const meanings = [...parts].map((each) => [each.getAttribute("formaction"), each.name, each.value, wordsOf(each)]);
  return JSON.stringify([form.getAttribute("action"), meanings, cardOf(form).hasAttribute("data-gone")]);
}

function survey() {
  return new Map(
    formsOf(main).map((form) => {
      const card = form.closest("article"); // a row's figures change all the time
      const places = [...form.querySelectorAll("button")].map((each) => each.getBoundingClientRect());
      return [form, { places, meaning: meaningOf(form), words: card && wordsOf(card) }];
    }),
  );
}

// Whatever may move a button is done through here.
function steadily(change) {
  const before = survey();
  const anchor = formAtPointer() ?? formInFocus();
  const anchors = anchor ? [anchor, cardOf(anchor)] : [];
  const tops = anchors.map((each) => each.getBoundingClientRect().top);
  change();
  const kept = anchors.findIndex((each) => each.isConnected);
  scrollBack(anchors[kept], tops[kept]);

  for (const [form, { places, meaning, words }] of survey()) {
    const old = before.get(form);
    const hasMoved = ({ x, y }, index) => Math.hypot(x - old.places[index].x, y - old.places[index].y) > STILL_PX;
    if (old && old.words !== words) cardOf(form).dataset.changed = "";
    const hasChanged = old && (old.words !== words || old.meaning !== meaning);
    if (hasChanged || (places.some(isInView) && (!old || places.some(hasMoved)))) settle(form, AFTER_UPDATE_MS);
  }
  markButtons();
}

function settle(form, ms) {
  const until = performance.now() + ms;
  if (settling.get(form)?.until > until) return;
  clearTimeout(settling.get(form)?.timer);
  const timer = setTimeout(() => {
    settling.delete(form);
    markButtons();
  }, ms);
  settling.set(form, { until, timer });
}

function reasonToWait(form) {
  if (sending.has(cardOf(form))) return "Your last click is still being carried out.";
  if (cardOf(form).hasAttribute("data-gone")) return "Nothing was done: this is no longer listed.";
  if (settling.has(form)) return "That click was ignored, as this had only just changed. Read it, and click again.";
}

// Not `disabled`, which would drop the focus, and swallow a click without a word.
function markButtons() {
  for (const form of formsOf(document.body)) {
    for (const button of form.querySelectorAll("button")) button.ariaDisabled = reasonToWait(form) ? "true" : null;
  }
}

// Loading

async function load(url, options) {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const response = await fetch(url, { signal, headers: { Accept: "text/html" }, ...options });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const isThisPage = new URL(response.url).pathname === location.pathname;
  const problem = page.querySelector("[role=alert]")?.textContent ?? `HTTP ${response.status}.`;
  return { response, page, isThisPage, problem };
}

// Only the browser knows the prefix under which a proxy serves the pages.
function fillAddress(page) {
  const own = JSON.stringify(document.querySelector(".brand").href.replace(/\/$/, ""));
  page.querySelector("[data-own-address]")?.replaceChildren(own);
}

function show(page) {
  document.title = page.title;
  fillAddress(page);
  steadily(() => {
    removeGone();
    patch(main, page.getElementById("main"));
  });
}

function showStatus(problem = "") {
  const text = problem && `Not up to date. ${problem}`;
  if (stale.textContent !== text) steadily(() => (stale.textContent = text));
  live.hidden = !main.dataset.refreshSec;
  live.dataset.status = isPaused() ? "paused" : problem ? "stale" : "live";
  live.textContent = isPaused() ? "Paused" : problem ? "Retrying" : "Live";
}

function announce(text, isBadNews = false) {
  notice.textContent = text;
  notice.classList.toggle("failure", isBadNews);
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => notice.replaceChildren(), NOTICE_MS);
}

async function refresh() {
  const began = generation;
  try {
    const { response, page, isThisPage, problem } = await load(location.href);
    if (began !== generation) return;
    if (!isThisPage) {
      // The sign-in has ended. What was typed stays.
      if (isInUse(main)) showStatus("Your sign-in has ended. Sign in in another tab, and this one goes on.");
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
    if (!isPaused() && !sending.size && !document.hidden) await refresh();
  }
}

// Acting

// An action is sent from here, so that a refusal shows beside its form and nothing typed is lost.
async function act(form, button) {
  const url = button?.getAttribute("formaction") ?? form.getAttribute("action");
  const body = new URLSearchParams(new FormData(form, button));
  const card = cardOf(form);
  generation += 1;
  sending.add(card);
  steadily(() => form.querySelector(".problem")?.remove());
  if (signedOut.delete(form)) body.set("csrf", await renewProof(form));
  const { response, page, isThisPage, problem } = await load(url, { method: "POST", body }).catch(() => ({
    problem: "The registry did not answer. Check whether this was done before you try again.",
  }));
  // The form stays busy, since this page takes clicks until the next one has come.
  if (response?.redirected && !(isThisPage && response.ok)) return location.assign(response.url);

  sending.delete(card);
  if (form.dataset.answerIn && page?.getElementById(form.dataset.answerIn)) return showAnswer(form, page);
  if (response?.redirected) showDone(form, page);
  else if (page?.getElementById("sign-in")) offerSignIn(form, problem);
  else if (page?.querySelector("[data-code=stale_form]")) {
    signedOut.add(form);
    complain(form, "Nothing was done, as this form is from an earlier sign-in. Send it again.");
  } else complain(form, problem);
  const wasRefused = response?.status >= 400 && response.status < 500;
  if (wasRefused) return;
  // A form that was in no card may have given its place to another, as Pause does to Resume.
  const neighbours = card.isConnected ? formsOf(card) : formsOf(main).filter((each) => settling.has(each));
  for (const each of neighbours) settle(each, AFTER_ACTION_MS);
  markButtons();
}

function showDone(form, page) {
  const card = cardOf(form);
  const outcome = page.getElementById("notice").textContent;
  const hadFocus = card.contains(document.activeElement);
  // A card that is done with goes on showing what was typed and sent.
  if (!card.id || page.getElementById(card.id)) form.reset();
  show(page);
  announce(outcome, page.getElementById("notice").matches(".failure"));
  const isGone = card.hasAttribute("data-gone");
  if (isGone) {
    card.dataset.gone = outcome || "Done.";
    card.tabIndex = -1; // so that Tab goes on from here
  }
  if (hadFocus && (isGone || !card.contains(document.activeElement))) {
    (isGone ? card : main).focus({ preventScroll: true });
  }
}

// For a form that only asks. It leaves no entry in the history, which Back would have to post again.
// The form itself is not patched, since Back restores only the fields that differ from their defaults.
function showAnswer(form, page) {
  const place = document.getElementById(form.dataset.answerIn);
  form.elements.task_id.value = page.getElementById(form.id).elements.task_id.value;
  steadily(() => patch(place, page.getElementById(place.id)));
  place.firstElementChild.scrollIntoView({ block: "nearest" });
}

function offerSignIn(form, text) {
  const href = new URL("login", document.querySelector(".brand").href);
  const link = Object.assign(document.createElement("a"), { href, target: "_blank" });
  link.textContent = "Sign in in a new tab";
  signedOut.add(form);
  complain(form, text, " ", link, ", then send this again.");
}

// A form's proof is tied to the token, which may be a new one.
async function renewProof(form) {
  const { page } = await load(location.href).catch(() => ({}));
  const field = form.elements.csrf;
  return (field.value = page?.querySelector("[name=csrf]")?.value ?? field.value);
}

function complain(form, ...parts) {
  const problem = Object.assign(document.createElement("p"), { className: "problem", role: "alert" });
  problem.append(...parts);
  steadily(() => form.append(problem));
}

document.addEventListener("submit", (event) => {
  const { target: form, submitter: button } = event;
  if (!form.matches(FORM)) return;
  event.preventDefault();
  const reason = reasonToWait(form);
  if (reason) announce(reason);
  else if (!button?.dataset.confirm || confirm(button.dataset.confirm)) act(form, button);
});

// The system says what is a double click, also if its first half was on the page before.
document.addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest(`${FORM} button`)) return;
  event.preventDefault();
  announce("The second click of a double click was ignored.");
});

document.addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter" && event.target.matches(`${FORM} :not(textarea)`)) event.preventDefault();
});

for (const type of ["pointerover", "pointermove", "pointerdown"]) {
  document.addEventListener(type, (event) => (pointerY = event.clientY));
}
document.documentElement.addEventListener("pointerleave", (event) => {
  if (event.pointerType !== "touch") pointerY = null; // a finger comes back to where it was
});

// A page that an action has left would come back from the browser's cache with its form still busy.
addEventListener("pageshow", (event) => event.persisted && sending.size && location.reload());

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-tick-all]")) {
    for (const each of target.closest("table").querySelectorAll(TICK)) each.checked = target.checked;
  }
  if (!target.matches(`${TICK}, [data-tick-all]`)) return;
  generation += 1;
  showStatus();
});

live.addEventListener("click", () => {
  paused = !isPaused();
  if (!paused) for (const each of main.querySelectorAll(`${TICK}, [data-tick-all]`)) each.checked = false;
  showStatus();
});

const address = new URL(location);
if (address.searchParams.has("done")) {
  address.searchParams.delete("done");
  history.replaceState(null, "", address);
  announce(notice.textContent, notice.matches(".failure"));
  for (const form of formsOf(main)) settle(form, AFTER_ACTION_MS);
  markButtons();
}
fillAddress(document);
showStatus();
keepFresh();
