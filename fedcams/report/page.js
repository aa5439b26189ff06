// Users' text goes into the page only as text nodes and properties, never as markup.
const PAGE_SIZE = 20;
const find = (selector) => document.querySelector(selector);
const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
const formatInteger = (number) => number.toLocaleString("en");
const collator = new Intl.Collator("en", { numeric: true });

function createElement(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Missing values come last in both directions.
function compare(a, b, direction) {
  if (a === null || b === null) return (a === null) - (b === null);
  return direction * (Number.isNaN(a - b) ? collator.compare(a, b) : a - b);
}

function sortOnClick(heading, sort) {
  heading.onclick = () => {
    const descending = heading.ariaSort === "ascending";
    for (const other of heading.parentElement.children) other.ariaSort = null;
    heading.ariaSort = descending ? "descending" : "ascending";
    sort(descending ? -1 : 1);
  };
}

for (const figure of document.querySelectorAll(".figure")) {
  const buttons = [...figure.querySelectorAll("button")];
  const images = figure.querySelectorAll("img");
  for (const chosen of buttons) {
    chosen.onclick = () =>
      buttons.forEach((button, index) => {
        button.ariaPressed = button === chosen;
        images[index].hidden = button !== chosen;
      });
  }
}

for (const heading of document.querySelectorAll(".sortable th")) {
  const body = heading.closest("table").tBodies[0];
  const value = (row) => {
    const cell = row.cells[heading.cellIndex];
    const text = cell.dataset.value ?? cell.textContent;
    return ["", "None", "nan"].includes(text) ? null : text;
  };
  sortOnClick(heading, (direction) =>
    body.append(...[...body.rows].sort((a, b) => compare(value(a), value(b), direction))),
  );
}

const packed = Uint8Array.from(atob(find("#clients").dataset.clients), (c) => c.charCodeAt(0));
const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
const [colours, partitions, runs] = await new Response(stream).json();
const getColourStyle = (index) => `background: ${colours[index % colours.length]}`;
let clients, columns, classes, start;

function createLabelBar(counts) {
  const parts = counts.flatMap((count, index) => {
    const style = `flex: ${count}; ${getColourStyle(index)}`;
    return count ? [createElement("i", [], { style, title: `${classes[index]}: ${formatInteger(count)}` })] : [];
  });
  return createElement("div", parts, { className: "labels" });
}

const COLUMNS = [
  { key: "name", title: "Client", show: String },
  { key: "labels", title: "Labels", show: createLabelBar, order: (counts) => counts.indexOf(Math.max(...counts)) },
  { key: "examples", title: "Examples", show: formatInteger },
  { key: "drawn", title: "Rounds drawn", show: formatInteger },
  { key: "answered", title: "Answered", show: formatInteger },
  { key: "accuracy", title: "Accuracy", show: formatPercent },
  { key: "drop", title: "Last dropped because", show: String },
];

function showPage(first) {
  start = first;
  const cell = (client, { key, show }) => createElement("td", [client[key] === null ? "–" : show(client[key])]);
  const rows = clients.slice(start, start + PAGE_SIZE);
  find("#clients tbody").replaceChildren(
    ...rows.map((client) => createElement("tr", columns.map((column) => cell(client, column)))),
  );
  find("#clients nav").hidden = clients.length <= PAGE_SIZE;
  find("#previous").disabled = start === 0;
  find("#next").disabled = start + PAGE_SIZE >= clients.length;
  find("#position").textContent = `${formatInteger(start + 1)} to ${formatInteger(start + rows.length)} of ${formatInteger(clients.length)}`;
}

function describeClients(accuracies) {
  if (!clients.length) return "This run has recorded no clients yet.";
  const active = clients.filter((client) => client.answered).length;
  const part = `${formatInteger(active)} of ${formatInteger(clients.length)} clients have taken part.`;
  if (!accuracies.length) return part;
  const formatQuantile = (fraction) => {
    const index = fraction * (accuracies.length - 1);
    return formatPercent((accuracies[Math.floor(index)] + accuracies[Math.ceil(index)]) / 2);
  };
  return `${part} Accuracy runs from ${formatQuantile(0)} to ${formatQuantile(1)}, with a median of ${formatQuantile(0.5)}.`;
}

function createHeading({ key, title, order = (value) => value }) {
  const heading = createElement("th", [createElement("button", [title])]);
  const value = (client) => (client[key] === null ? null : order(client[key]));
  sortOnClick(heading, (direction) => {
    clients.sort((a, b) => compare(value(a), value(b), direction));
    showPage(0);
  });
  return heading;
}

function showRun(run) {
  let names, examples, labels;
  [classes, names, examples, labels] = partitions[run.partition];
  const drops = new Map(run.drops);
  clients = names.map((name, index) => ({
    name,
    labels: labels[index],
    examples: examples[index],
    drawn: run.drawn[index],
    answered: run.drawn[index] - run.missed[index],
    accuracy: run.permille[index] < 0 ? null : run.permille[index] / 1000,
    drop: drops.get(name) ?? null,
  }));
  columns = COLUMNS.filter(({ key }) => clients.some((client) => client[key] !== null));
  find("#clients thead tr").replaceChildren(...columns.map(createHeading));
  const accuracies = clients.flatMap((client) => client.accuracy ?? []).sort((a, b) => a - b);
  find("#overview").textContent = describeClients(accuracies);
  find("#estimated").hidden = !run.estimated;
  find("#measured").hidden = run.estimated || !accuracies.length;
  const entry = (name, index) =>
    createElement("span", [createElement("i", [], { className: "swatch", style: getColourStyle(index) }), name]);
  const key = classes.length <= colours.length ? classes.map(entry) : ["Point at a bar to see its class."];
  find("#classes").replaceChildren(...(labels.some(Boolean) ? key : []));
  showPage(0);
}

find("#run").append(...runs.map((run) => new Option(run.name)));
find("#run").onchange = (event) => showRun(runs[event.target.selectedIndex]);
find("#previous").onclick = () => showPage(start - PAGE_SIZE);
find("#next").onclick = () => showPage(start + PAGE_SIZE);
showRun(runs[0]);
