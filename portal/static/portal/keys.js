// Keyboard shortcuts. `data-key="a"` takes the focus and `data-press="j"` is clicked.
// No key decides anything by itself: a decision's button only gets the focus, and waits for Enter.
"use strict";

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (event.target.matches("textarea, select, input:not([type=checkbox], [type=radio])")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const rows = [...document.querySelectorAll("[data-row]")];
  const row = event.target.closest("[data-row]");
  const key = CSS.escape(event.key);
  const control = document.querySelector(`[data-key="${key}"], [data-press="${key}"]`);

  if (rows.length && (event.key === "j" || event.key === "k")) {
    const next = row ? rows[rows.indexOf(row) + (event.key === "j" ? 1 : -1)] : rows[0];
    next?.querySelector("a").focus();
  } else if (row && event.key === "x") {
    row.querySelector("[type=checkbox]")?.click();
  } else if (control && !event.repeat) {
    if (control.dataset.press) {
      control.click();
    } else if (control.matches("details")) {
      control.open = true;
      control.querySelector("input, textarea, select")?.focus();
    } else {
      control.focus();
    }
  } else {
    return;
  }
  event.preventDefault();
});

document.addEventListener("click", (event) => {
  // The second half of a double click can land on the same button of the next action.
  if (event.detail > 1 && event.target.closest("[name=verdict]")) event.preventDefault();
  if (event.target.closest("[data-tick-all]")) {
    const boxes = [...document.querySelectorAll("[data-row] [type=checkbox]")];
    const isAnyClear = boxes.some((box) => !box.checked);
    for (const box of boxes) box.checked = isAnyClear;
  }
});
