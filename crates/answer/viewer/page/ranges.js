// Requests, outbound calls, marks and frames: the table of their names, and the ranges of one name.

const HISTOGRAM_HEIGHT = 64;

const ranges = new Follower("ranges", drawInspector);

/** Its name, and for outbound calls their peer. @param {RangeGroup} group */
const groupLabel = ({ name, peer }) => (peer ? [name, make("span.faint", peer)] : [name]);

/** A name, which opens the list of its ranges. @param {RangeGroup} group */
function groupButton(group) {
  const { key, name, peer } = group;
  const button = clickable("button.function.clip", () => update({ group: key, span: null, function: null, range: null, tracks: [] }), ...groupLabel(group));
  button.title = peer ? `${name} at ${peer}` : name;
  return keyed(`group ${key}`, button);
}

function drawRangeGroups() {
  const { groupSort: sort, groupsReversed: reversed } = view;
  /** @type {(tag: string, key: View["groupSort"], title: string) => HTMLElement} */
  const heading = (tag, key, title) => {
    const choose = () => update({ groupSort: key, groupsReversed: key === sort && !reversed });
    return sortHeading(tag, title, key === sort ? (sort === "name") === reversed : null, choose);
  };
  /** @type {(a: RangeGroup, b: RangeGroup) => number} */
  const compare = (a, b) => (reversed ? -1 : 1) * (sort === "name" ? a.name.localeCompare(b.name) : b[sort] - a[sort]);
  const listed = summary.slowest.filter(({ name }) => name.toLowerCase().includes(view.search.toLowerCase()));
  const tables = [...new Set(listed.map((group) => group.heading))].map((title) => {
    const figures = /** @type {const} */ ([["count", "Count"], ["total", "Total"], ["p50", "Median"], ["p99", "p99"], ["nanos", "Longest"]]);
    const headings = [heading("th", "name", title), ...figures.map(([key, name]) => heading("th.figure", key, name))];
    const lines = listed.filter((group) => group.heading === title).sort(compare).map((group) => {
      const times = [group.total, group.p50, group.p99, group.nanos].map((nanos) => (nanos ? duration(nanos) : "–"));
      const line = make("tr", make("td", groupButton(group)), ...[count(group.count), ...times].map((text) => make("td.figure", text)));
      line.ariaSelected = `${group.key === view.group}`;
      return line;
    });
    return make("table", make("thead", make("tr", ...headings)), make("tbody", ...lines));
  });
  const nothing = view.search ? `No name matches “${view.search}”.` : "The trace has no requests, marks or frames.";
  redraw(byId("ranges"), tables.length ? [...tables, ...andMore(summary.more_slowest)] : [make("p.faint", nothing)]);
}

/** @param {RangesAnswer} answer */
function rangesDetails({ name, count: total, histogram, rows: listed }) {
  const tallest = histogram.reduce((most, bucket) => Math.max(most, bucket.count), 1);
  const bars = histogram.map((bucket) => {
    const { longest } = bucket;
    const bar = clickable("button", () => longest && chooseSpan(longest, true), make("span"));
    bar.title = bar.ariaLabel = `${count(bucket.count)} from ${duration(bucket.from)} to ${duration(bucket.to)}`;
    bar.toggleAttribute("disabled", !longest);
    // One slow request among thousands must still show.
    bar.style.setProperty("--height", `${bucket.count && Math.max(3, (HISTOGRAM_HEIGHT * bucket.count) / tallest)}px`);
    return keyed(`bucket ${bucket.from}`, bar);
  });
  const ends = histogram.length ? [histogram[0].from, histogram[histogram.length - 1].to].map((nanos) => make("span", duration(nanos))) : [];
  /** @type {(tag: string, order: RangeOrder, title: string) => HTMLElement} */
  const heading = (tag, order, title) => sortHeading(tag, title, order === view.order ? order === "longest" : null, () => update({ order }));
  const lines = listed.map(({ place, nanos, description, unfinished }) => {
    const button = clickable("button.function.clip", () => chooseSpan(place, true), moment(place.start, 1e6), make("span.faint", description));
    button.title = description;
    const length = `${unfinished ? "over " : ""}${nanos ? duration(nanos) : "–"}`;
    return make("tr", make("td", keyed(`range ${canonical(place)}`, button)), make("td.figure", length));
  });
  return [
    backButton({ group: null }),
    make("h2", `${name} · ${count(total)}×`),
    ...(bars.length ? [make("h3", "How long they took"), make("div.histogram", ...bars), make("div.axis.faint", ...ends)] : []),
    make("table", make("thead", make("tr", heading("th", "first", "Start"), heading("th.figure", "longest", "Duration"))), make("tbody", ...lines)),
    ...andMore(total - listed.length),
  ];
}
