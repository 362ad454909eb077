// Keeps each element with an id and `data-live="topic"` up to date, by fetching it again from
// `data-live-url` or from the page's own address. One marked `data-live-soon` is waiting for
// something that no topic announces, and is fetched every second for as long as it is so marked.
"use strict";

document.addEventListener("DOMContentLoaded", () => {
  const PAUSE = 1000;
  // Covers lost announcements and a Redis that is down, and keeps ages and deadlines true.
  const ANYWAY = 15000;
  const TOKEN = "[name=csrfmiddlewaretoken]";
  const regions = () => [...document.querySelectorAll("[data-live]")];
  const topicsOf = (region) => region.dataset.live.split(" ");
  const topics = new Set(regions().flatMap(topicsOf));
  const stale = new Set();
  let isFetching = false;
  let isPressing = false;
  if (!topics.size) return;

  function refresh(isAffected = () => true) {
    for (const region of regions().filter(isAffected)) stale.add(region.id);
    fetchStale();
  }

  async function fetchStale() {
    if (isFetching || document.hidden || !stale.size) return;
    isFetching = true;
    const urlOf = (region) => region.dataset.liveUrl || location.href;
    const due = regions().filter((region) => stale.has(region.id));
    stale.clear();
    const urls = [...new Set(due.map(urlOf))];
    await Promise.allSettled(urls.map((url) => update(url, due.filter((r) => urlOf(r) === url))));
    setTimeout(() => {
      isFetching = false;
      fetchStale();
    }, PAUSE);
  }

  async function update(url, due) {
    const options = { headers: { "X-Live": "1" }, signal: AbortSignal.timeout(ANYWAY) };
    const reply = await fetch(url, options).catch(() => null);
    const isCurrent = Boolean(reply?.ok && !reply.redirected);
    document.body.classList.toggle("il-out-of-date", !isCurrent);
    if (!isCurrent) return;
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    for (const region of due) {
      const fresh = page.getElementById(region.id);
      // A click is lost if its target is replaced between press and release.
      if (isPressing) stale.add(region.id);
      else if (fresh) replace(region, fresh);
    }
  }

  // Ticks, typed text, open sections with their scrolling, and the focus carry over, by id.
  function replace(region, fresh) {
    const twin = (element) => (element.id ? fresh.querySelector(`#${CSS.escape(element.id)}`) : null);
    for (const old of region.querySelectorAll("details")) twin(old)?.toggleAttribute("open", old.open);
    // Django salts the token anew for each reply. That alone must not cost a reader their selection.
    const token = fresh.querySelector(TOKEN)?.value;
    if (token) for (const old of region.querySelectorAll(TOKEN)) old.value = token;
    if (region.isEqualNode(fresh)) return;
    for (const box of [...region.querySelectorAll(":checked")].map(twin)) if (box) box.checked = true;
    for (const old of region.querySelectorAll("input[type=text]")) {
      if (old.value !== old.defaultValue && twin(old)) twin(old).value = old.value;
    }
    const focused = twin(document.activeElement);
    const scrolled = [...region.querySelectorAll("details[open] > pre")].map((old) => [
      twin(old.parentElement)?.querySelector("pre"), old.scrollLeft, old.scrollTop,
    ]);
    region.replaceWith(fresh);
    for (const [pre, left, top] of scrolled) pre?.scrollTo(left, top);
    focused?.focus({ preventScroll: true });
  }

  function connect(delay) {
    const query = new URLSearchParams([...topics].map((topic) => ["topic", topic]));
    const socket = new WebSocket(`${location.origin.replace("http", "ws")}/admin/live/?${query}`);
    socket.onopen = () => {
      delay = PAUSE;
      document.body.classList.add("il-listening");
      refresh(); // Whatever was announced before now has been missed.
    };
    socket.onmessage = ({ data }) => refresh((region) => topicsOf(region).includes(data));
    socket.onclose = () => {
      document.body.classList.remove("il-listening");
      setTimeout(() => connect(Math.min(delay * 2, ANYWAY)), delay);
    };
  }

  for (const type of ["pointerdown", "pointerup", "pointercancel", "contextmenu"]) {
    document.addEventListener(type, () => (isPressing = type === "pointerdown"));
  }
  document.addEventListener("visibilitychange", fetchStale);
  setInterval(refresh, ANYWAY);
  setInterval(() => refresh((region) => "liveSoon" in region.dataset), PAUSE);
  connect(PAUSE);
});
