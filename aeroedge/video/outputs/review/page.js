"use strict";
// Only one page of cards is ever in the document, so ten thousand objects cost no more than a hundred.
const PAGE_SIZE = 96;
const METRES_PER_DEGREE = 111200;
const byId = (id) => document.getElementById(id);

const { run, fields: fieldList } = byId("objects").dataset;
const fields = fieldList.split(",");
const keys = [...fields, "box", "centre", "shape"];
const objects = JSON.parse(byId("objects").textContent).map((row) =>
  Object.fromEntries(keys.map((key, at) => [key, row[at]])),
);
const isMap = objects.some((one) => one.latitude !== null);
const byClass = new Map();
for (const one of objects) byClass.set(one.class_name, (byClass.get(one.class_name) ?? 0) + 1);
const classNames = [...byClass.keys()].sort((a, b) => byClass.get(b) - byClass.get(a));
const colours = new Map(classNames.map((name, at) => [name, `hsl(${(215 + at * 137.5) % 360} 70% 42%)`]));
const hiddenClasses = new Set();
let shown = [];
let page = 0;
let dots = [];

// Decisions

const storageKey = `aeroedge-review-${run}`;
let isStored = true;

function storedDecisions() {
  try {
    return JSON.parse(localStorage.getItem(storageKey) ?? "{}");
  } catch {
    isStored = false;
    return {};
  }
}

let decisions = storedDecisions();
const stateOf = (one) => decisions[one.id] ?? "undecided";

function decide(ids, decision) {
  for (const id of ids) {
    if (decision) decisions[id] = decision;
    else delete decisions[id];
  }
  try {
    localStorage.setItem(storageKey, JSON.stringify(decisions));
  } catch {
    isStored = false;
  }
  showDecisions();
}

function showDecisions() {
  for (const card of document.querySelectorAll("article")) {
    card.className = decisions[card.dataset.id] ?? "";
    for (const button of card.querySelectorAll("button")) {
      button.setAttribute("aria-pressed", button.dataset.decision === card.className);
    }
  }
  const count = (state) => objects.filter((one) => stateOf(one) === state).length;
  const warning = isStored ? "" : " This browser cannot store decisions, so export before you close the page.";
  byId("tally").textContent =
    `${objects.length} objects: ${count("kept")} kept, ${count("rejected")} rejected, ` +
    `${count("undecided")} undecided.${warning}`;
  byId("export-csv").disabled = byId("export-map").disabled = !count("kept");
  drawPlot();
}

// Cards

function clock(seconds) {
  return `${Math.floor(seconds / 60)}:${(seconds % 60).toFixed(1).padStart(4, "0")}`;
}

function cardOf(one) {
  const card = byId("card").content.firstElementChild.cloneNode(true);
  const [left, top, right, bottom] = one.box;
  const percent = (value) => `${value}%`;
  card.dataset.id = one.id;
  Object.assign(card.querySelector("img"), { src: `crops/${one.id}.jpg`, alt: `${one.class_name} ${one.id}` });
  Object.assign(card.querySelector(".crop").style, {
    width: percent(100 * Math.min(1, one.shape)),
    aspectRatio: one.shape,
  });
  Object.assign(card.querySelector("i").style, {
    left: percent(left),
    top: percent(top),
    width: percent(right - left),
    height: percent(bottom - top),
  });
  card.querySelector("h2").textContent = `${one.class_name} #${one.id} · ${Math.round(100 * one.confidence)}%`;
  const span = one.first_time_s === null ? "" : `${clock(one.first_time_s)} to ${clock(one.last_time_s)}`;
  const source = hasSeveralSources ? (one.source ?? "").split("/").pop() : "";
  card.querySelector(".when").textContent = [source, span].filter(Boolean).join(", ");
  card.querySelector(".when").title = one.source ?? "";
  const speed = one.speed_m_s === null ? "" : `, ${one.speed_m_s} m/s`;
  const error = one.error_m === null ? "" : ` ±${Math.ceil(one.error_m)} m`;
  const place = one.latitude === null ? "" : `${one.latitude.toFixed(6)}, ${one.longitude.toFixed(6)}${error}`;
  card.querySelector(".where").textContent = place + speed;
  return card;
}

const hasSeveralSources = objects.some((one) => one.source !== objects[0].source);
const onThisPage = () => shown.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);

function showPage(number) {
  const lastPage = Math.max(0, Math.ceil(shown.length / PAGE_SIZE) - 1);
  page = Math.min(Math.max(number, 0), lastPage);
  const here = onThisPage();
  byId("cards").replaceChildren(...here.map(cardOf));
  byId("page-shown").textContent = here.length
    ? `${page * PAGE_SIZE + 1} to ${page * PAGE_SIZE + here.length} of ${shown.length}`
    : `No object ${objects.length ? "passes these filters" : "was found"}`;
  byId("previous").disabled = page === 0;
  byId("next").disabled = page === lastPage;
  byId("keep-rest").disabled = !here.length;
  showDecisions();
}

function filter() {
  const least = byId("least").value;
  const state = byId("state").value;
  const orders = {
    surest: (a, b) => b.confidence - a.confidence,
    unsure: (a, b) => a.confidence - b.confidence,
    found: (a, b) => a.id - b.id,
  };
  byId("least-shown").textContent = `${least}%`;
  shown = objects
    .filter((one) => !hiddenClasses.has(one.class_name) && Math.round(100 * one.confidence) >= least)
    .filter((one) => !state || stateOf(one) === state)
    .sort(orders[byId("order").value]);
  showPage(0);
}

function goTo(position) {
  if (position < 0 || position >= shown.length) return;
  if (Math.floor(position / PAGE_SIZE) !== page) showPage(Math.floor(position / PAGE_SIZE));
  if (byId("closer").open) enlarge(shown[position]);
  else byId("cards").children[position % PAGE_SIZE].focus();
}

function enlarge(one) {
  byId("closer").replaceChildren(cardOf(one));
  if (!byId("closer").open) byId("closer").showModal();
  byId("closer").firstElementChild.focus();
  showDecisions();
}

// The plot

function placeOf(one, origin) {
  if (!isMap) return [one.centre[0], one.centre[1]];
  const eastDegrees = ((one.longitude - origin.longitude + 540) % 360) - 180;
  const shrinking = Math.cos((origin.latitude * Math.PI) / 180);
  return [eastDegrees * shrinking * METRES_PER_DEGREE, (origin.latitude - one.latitude) * METRES_PER_DEGREE];
}

const placed = objects.filter((one) => !isMap || one.latitude !== null);
const places = new Map(placed.map((one) => [one, placeOf(one, placed[0])]));
const bounds = [0, 1].map((axis) => {
  const values = [...places.values()].map((place) => place[axis]).sort((a, b) => a - b);
  return { middle: (values[0] + values.at(-1)) / 2, extent: Math.max(values.at(-1) - values[0], 10) };
});

function drawPlot() {
  const canvas = byId("plot");
  const size = [canvas.clientWidth, canvas.clientHeight];
  [canvas.width, canvas.height] = size.map((side) => side * devicePixelRatio);
  const pen = canvas.getContext("2d");
  const scale = Math.min(...bounds.map(({ extent }, axis) => (size[axis] - 44) / extent));
  const radius = shown.length > 1000 ? 1.5 : 3.5;
  pen.scale(devicePixelRatio, devicePixelRatio);
  dots = [];
  shown.forEach((one, position) => {
    if (!places.has(one)) return;
    const [x, y] = places.get(one).map((value, axis) => size[axis] / 2 + (value - bounds[axis].middle) * scale);
    dots.push({ x, y, position });
    pen.fillStyle = stateOf(one) === "rejected" ? "#d3d9e0" : colours.get(one.class_name);
    pen.fillRect(x - radius, y - radius, 2 * radius, 2 * radius);
  });
  if (isMap) drawScale(pen, scale, size[1]);
  const unplaced = shown.length - dots.length;
  byId("plot-caption").textContent =
    (isMap ? "On the ground, north up." : "No positions are known, so these are places in the picture.") +
    (unplaced ? ` ${unplaced} have no position.` : "") +
    " Click a dot to see its object.";
}

function drawScale(pen, pixelsPerMetre, height) {
  const metres = 10 ** Math.floor(Math.log10(150 / pixelsPerMetre));
  pen.fillStyle = "#1c2430";
  pen.font = "12px system-ui, sans-serif";
  pen.fillRect(10, height - 10, metres * pixelsPerMetre, 2);
  pen.fillText(`${metres} m`, 16 + metres * pixelsPerMetre, height - 5);
}

// Export

function csvCell(value) {
  if (typeof value !== "string") return value ?? "";
  const text = /^\s*[=+\-@]/.test(value) ? `'${value}` : value; // or a spreadsheet would run it as a formula
  return `"${text.replaceAll('"', '""')}"`;
}

function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
}

const kept = () => objects.filter((one) => stateOf(one) === "kept");

byId("export-csv").onclick = () => {
  const rows = [fields, ...kept().map((one) => fields.map((field) => one[field]))];
  download("kept.csv", "text/csv", "\ufeff" + rows.map((row) => row.map(csvCell).join(",") + "\r\n").join(""));
};

byId("export-map").hidden = !isMap;
byId("export-map").onclick = () => {
  const features = kept()
    .filter((one) => one.latitude !== null)
    .map((one) => ({
      type: "Feature",
      geometry: { type: "Point", coordinates: [one.longitude, one.latitude] },
      properties: Object.fromEntries(fields.map((field) => [field, one[field]])),
    }));
  download("kept.geojson", "application/geo+json", JSON.stringify({ type: "FeatureCollection", features }));
};

// Events

const positionOf = (card) => shown.findIndex((one) => one.id === Number(card.dataset.id));

for (const name of classNames) {
  const box = Object.assign(document.createElement("input"), { type: "checkbox", checked: true });
  box.style.accentColor = colours.get(name);
  box.onchange = () => {
    if (box.checked) hiddenClasses.delete(name);
    else hiddenClasses.add(name);
    filter();
  };
  byId("classes").appendChild(document.createElement("label")).append(box, ` ${name} (${byClass.get(name)})`);
}
for (const id of ["least", "state", "order"]) byId(id).oninput = filter;
byId("previous").onclick = () => showPage(page - 1);
byId("next").onclick = () => showPage(page + 1);
byId("keep-rest").onclick = () => {
  const undecided = onThisPage().filter((one) => stateOf(one) === "undecided");
  decide(undecided.map((one) => one.id), "kept");
};

byId("plot").onclick = ({ offsetX, offsetY }) => {
  const distance = (dot) => Math.hypot(dot.x - offsetX, dot.y - offsetY);
  const [nearest] = dots.filter((dot) => distance(dot) < 20).sort((a, b) => distance(a) - distance(b));
  if (nearest) goTo(nearest.position);
};

addEventListener("click", ({ target }) => {
  const card = target.closest("article");
  const decision = target.dataset.decision;
  if (decision) decide([card.dataset.id], card.className === decision ? null : decision);
  else if (byId("closer").open) byId("closer").close();
  else if (target.closest(".picture")) enlarge(shown[positionOf(card)]);
});

addEventListener("keydown", (event) => {
  const card = event.target.closest("article") ?? (event.target === document.body && byId("cards").firstElementChild);
  if (!card || event.ctrlKey || event.metaKey || event.altKey) return;
  const columns = getComputedStyle(byId("cards")).gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
  const decision = { k: "kept", r: "rejected" }[event.key.toLowerCase()];
  if (decision) decide([card.dataset.id], decision);
  if (decision || step) goTo(positionOf(card) + (step ?? 1));
  else if (event.key === "Enter" && event.target === card) enlarge(shown[positionOf(card)]);
  else return;
  event.preventDefault();
});

// Another tab with this page would otherwise save its older decisions over these.
addEventListener("storage", () => {
  decisions = storedDecisions();
  showDecisions();
});
addEventListener("resize", drawPlot);
filter();
