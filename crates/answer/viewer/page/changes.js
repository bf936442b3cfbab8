// What grew and shrank since another trace, as `stackloom diff` finds it.

const changes = new Follower("changes", drawProfile);

/** @type {(before: number, after: number) => HTMLElement} */
function change(before, after) {
  return make(after > before ? "td.figure.alarm" : "td.figure", `${after < before ? "−" : "+"}${duration(Math.abs(after - before))}`);
}

function drawChanges() {
  if (!changes.answer) return redraw(byId("changes"), [make("p.faint", changes.error)]);
  const { before, after, functions, more_functions } = changes.answer;
  const lines = functions.filter(matchesSearch).map((row) => {
    const name = row.id === null ? make("span.function.clip", row.name, make("span.faint", row.place)) : functionButton({ ...row, id: row.id });
    const totals = row.total.map((nanos) => make("td.figure", nanos ? duration(nanos) : "–"));
    return make("tr", make("td", name), change(...row.own), change(...row.total), ...totals);
  });
  const headings = ["Self", "Total", "Before", "After"].map((title) => make("th.figure", title));
  const table = make("table", make("thead", make("tr", make("th", "Function"), ...headings)), make("tbody", ...lines));
  redraw(byId("changes"), [
    make("p", `${duration(before)} of CPU in ${summary.compared_with}, and ${duration(after)} in this trace.`),
    functions.length ? table : make("p.faint", "No function changed by more than noise."),
    ...andMore(more_functions),
  ]);
}
