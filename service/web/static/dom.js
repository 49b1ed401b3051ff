// Whatever a user named reaches the page only as text.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Shows the text, or hides the element if there is none. */
export function say(id, text) {
  $(id).hidden = !text;
  if ($(id).textContent !== text) $(id).textContent = text;
}

export function show(id) {
  const arriving = $(id).hidden;
  for (const view of document.querySelectorAll("main")) view.hidden = view.id !== id;
  $("back").hidden = id === "home";
  if (arriving) $(id).querySelector("h1").focus({ preventScroll: true });
}

export function report(error) {
  if (error.name !== "AbortError") say("problem", error.message);
}

/** Resolves, once it closes, with the value of the button that was pressed. */
export function ask(id) {
  const dialog = $(id);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true });
  });
}

export async function pause(milliseconds, signal) {
  await new Promise((resolve) => setTimeout(resolve, milliseconds));
  signal.throwIfAborted();
}
