// Where the person is. It all lives after the # of the address, so any view can be linked to.

export const route = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** The address with these keys changed. Null or "" removes one. */
export function link(changes) {
  const kept = Object.entries({ ...route(), ...changes }).filter(([, v]) => v != null && v !== "");
  return `#${new URLSearchParams(kept)}`;
}

/** Small moves, such as to the next step, replace the entry in the browser's history. */
export function go(changes, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", link(changes));
  dispatchEvent(new Event("hashchange"));
}

/** The attributes of a link, which follows the route as it is when clicked. */
export function leadsTo(changes) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes);
  };
  return { href: link(changes), onclick };
}
