"use strict";

// Only one page of cards is ever in the document, so ten thousand objects cost no more than a hundred.
const PAGE_SIZE = 96;

// Each object's row holds the table's fields, and then these (see writer.py):
// its box as percentages of its crop, its centre in the frame's pixels, and the crop's width over its height.
const EXTRA_FIELDS = ["boxPercent", "centreXy", "cropAspect"];

const METRES_PER_DEGREE = 111200;
const PLOT_MARGIN_PX = 22;
const MIN_PLOT_EXTENT = 10; // in metres or pixels, so that a single object has a finite scale
const CROWDED_PLOT_DOTS = 1000; // above this, dots are drawn smaller
const MAX_SCALE_BAR_PX = 150;
const CLICK_RADIUS_PX = 20;
const REJECTED_DOT_COLOUR = "#d3d9e0";
const TEXT_COLOUR = "#1c2430";

const SORT_ORDERS = {
  "most-confident": (a, b) => b.confidence - a.confidence,
  "least-confident": (a, b) => a.confidence - b.confidence,
  "first-seen": (a, b) => a.id - b.id,
};
const DECISION_KEYS = { k: "kept", r: "rejected" };

const byId = (id) => document.getElementById(id);

// The objects

const tableFields = byId("objects").dataset.fields.split(",");
const objects = readObjects();
const hasPosition = (object) => object.latitude !== null;
const isMap = objects.some(hasPosition);
const hasSeveralSources = objects.some((object) => object.source !== objects[0].source);
const classCounts = countClasses();
const classNames = [...classCounts.keys()].sort((a, b) => classCounts.get(b) - classCounts.get(a));
const classColours = new Map(classNames.map((name, index) => [name, classColour(index)]));

function readObjects() {
  const fields = [...tableFields, ...EXTRA_FIELDS];
  const toObject = (row) => Object.fromEntries(fields.map((field, column) => [field, row[column]]));
  return JSON.parse(byId("objects").textContent).map(toObject);
}

function countClasses() {
  const counts = new Map();
  for (const { class_name: name } of objects) {
    counts.set(name, (counts.get(name) ?? 0) + 1);
  }
  return counts;
}

// Steps of the golden angle keep any number of hues far apart.
function classColour(index) {
  const hue = (215 + index * 137.5) % 360;
  return `hsl(${hue} 70% 42%)`;
}

const confidencePercent = (object) => Math.round(100 * object.confidence);

// What is in view

const hiddenClasses = new Set();
let filtered = []; // the objects that pass the filters, in the chosen order
let page = 0;
let dots = []; // { x, y, index }: where the plot shows filtered[index]

// Decisions

const storageKey = `aeroedge-review-${byId("objects").dataset.run}`;
let canStore = true;
let decisions = loadDecisions(); // "kept" or "rejected", by object id

function loadDecisions() {
  try {
    return JSON.parse(localStorage.getItem(storageKey) ?? "{}");
  } catch {
    canStore = false;
    return {};
  }
}

function saveDecisions() {
  try {
    localStorage.setItem(storageKey, JSON.stringify(decisions));
  } catch {
    canStore = false;
  }
}

const decisionOf = (object) => decisions[object.id] ?? "undecided";
const objectsThatAre = (decision) => objects.filter((object) => decisionOf(object) === decision);

function decide(ids, decision) {
  for (const id of ids) {
    if (decision === "undecided") delete decisions[id];
    else decisions[id] = decision;
  }
  saveDecisions();
  showDecisions();
}

function showDecisions() {
  for (const card of document.querySelectorAll("article")) {
    const decision = decisions[card.dataset.id];
    card.className = decision ?? "";
    for (const button of card.querySelectorAll("button")) {
      button.setAttribute("aria-pressed", button.dataset.decision === decision);
    }
  }

  const kept = objectsThatAre("kept").length;
  const rejected = objectsThatAre("rejected").length;
  const undecided = objectsThatAre("undecided").length;
  let tally = `${objects.length} objects: ${kept} kept, ${rejected} rejected, ${undecided} undecided.`;
  if (!canStore) tally += " This browser cannot store decisions, so export before you close the page.";
  byId("tally").textContent = tally;
  byId("export-csv").disabled = kept === 0;
  byId("export-geojson").disabled = kept === 0;
  drawPlot();
}

// Cards

function minutesAndSeconds(timeS) {
  const minutes = Math.floor(timeS / 60);
  const seconds = (timeS % 60).toFixed(1).padStart(4, "0");
  return `${minutes}:${seconds}`;
}

function whenText(object) {
  const parts = [];
  const fileName = (object.source ?? "").split("/").pop();
  if (hasSeveralSources && fileName) parts.push(fileName);
  if (object.first_time_s !== null) {
    parts.push(`${minutesAndSeconds(object.first_time_s)} to ${minutesAndSeconds(object.last_time_s)}`);
  }
  return parts.join(", ");
}

function whereText(object) {
  let text = "";
  if (hasPosition(object)) {
    text = `${object.latitude.toFixed(6)}, ${object.longitude.toFixed(6)}`;
    if (object.error_m !== null) text += ` ±${Math.ceil(object.error_m)} m`;
  }
  if (object.speed_m_s !== null) text += `, ${object.speed_m_s} m/s`;
  return text;
}

function makeCard(object) {
  const card = byId("card").content.firstElementChild.cloneNode(true);
  card.dataset.id = object.id;

  const image = card.querySelector("img");
  image.src = `crops/${object.id}.jpg`;
  image.alt = `${object.class_name} ${object.id}`;

  // The crop fits within a square.
  const crop = card.querySelector(".crop");
  crop.style.width = `${100 * Math.min(1, object.cropAspect)}%`;
  crop.style.aspectRatio = object.cropAspect;

  const [left, top, right, bottom] = object.boxPercent;
  const box = card.querySelector(".box");
  box.style.left = `${left}%`;
  box.style.top = `${top}%`;
  box.style.width = `${right - left}%`;
  box.style.height = `${bottom - top}%`;

  card.querySelector("h2").textContent = `${object.class_name} #${object.id} · ${confidencePercent(object)}%`;
  card.querySelector(".when").textContent = whenText(object);
  card.querySelector(".when").title = object.source ?? "";
  card.querySelector(".where").textContent = whereText(object);
  return card;
}

const objectsOnPage = () => filtered.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);
const indexOfCard = (card) => filtered.findIndex((object) => object.id === Number(card.dataset.id));

function pageRangeText(cardCount) {
  if (objects.length === 0) return "No object was found";
  if (cardCount === 0) return "No object passes these filters";
  const start = page * PAGE_SIZE;
  return `${start + 1} to ${start + cardCount} of ${filtered.length}`;
}

function showPage(wanted) {
  const lastPage = Math.max(0, Math.ceil(filtered.length / PAGE_SIZE) - 1);
  page = Math.min(Math.max(wanted, 0), lastPage);
  const cards = objectsOnPage().map(makeCard);
  byId("cards").replaceChildren(...cards);
  byId("page-range").textContent = pageRangeText(cards.length);
  byId("previous").disabled = page === 0;
  byId("next").disabled = page === lastPage;
  byId("keep-undecided").disabled = cards.length === 0;
  showDecisions();
}

function applyFilters() {
  const minPercent = Number(byId("min-confidence").value);
  const wantedDecision = byId("decision-filter").value; // empty for all
  byId("min-confidence-value").textContent = `${minPercent}%`;
  filtered = objects
    .filter((object) => !hiddenClasses.has(object.class_name))
    .filter((object) => confidencePercent(object) >= minPercent)
    .filter((object) => wantedDecision === "" || decisionOf(object) === wantedDecision)
    .sort(SORT_ORDERS[byId("order").value]);
  showPage(0);
}

function focusCard(index) {
  if (index < 0 || index >= filtered.length) return;
  const itsPage = Math.floor(index / PAGE_SIZE);
  if (itsPage !== page) showPage(itsPage);
  if (byId("enlarged").open) enlarge(filtered[index]);
  else byId("cards").children[index % PAGE_SIZE].focus();
}

function enlarge(object) {
  const dialog = byId("enlarged");
  const card = makeCard(object);
  dialog.replaceChildren(card);
  if (!dialog.open) dialog.showModal();
  card.focus();
  showDecisions();
}

// The plot

const plotPoints = findPlotPoints(); // { x, y } by object, with y downwards
const xRange = rangeOf("x");
const yRange = rangeOf("y");

// On a map, metres from the first object that has a position. Otherwise, pixels in the frame.
function findPlotPoints() {
  if (!isMap) {
    return new Map(objects.map((object) => [object, { x: object.centreXy[0], y: object.centreXy[1] }]));
  }
  const located = objects.filter(hasPosition);
  return new Map(located.map((object) => [object, metresFrom(located[0], object)]));
}

function metresFrom(origin, object) {
  const eastDegrees = ((object.longitude - origin.longitude + 540) % 360) - 180; // wrapped at the date line
  const southDegrees = origin.latitude - object.latitude;
  const cosLatitude = Math.cos((origin.latitude * Math.PI) / 180);
  return { x: eastDegrees * cosLatitude * METRES_PER_DEGREE, y: southDegrees * METRES_PER_DEGREE };
}

function rangeOf(axis) {
  let low = Infinity;
  let high = -Infinity;
  for (const point of plotPoints.values()) {
    low = Math.min(low, point[axis]);
    high = Math.max(high, point[axis]);
  }
  return { middle: (low + high) / 2, extent: Math.max(high - low, MIN_PLOT_EXTENT) };
}

function drawPlot() {
  const canvas = byId("plot");
  const width = canvas.clientWidth;
  const height = canvas.clientHeight;
  canvas.width = width * devicePixelRatio; // this clears it too
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);

  const xScale = (width - 2 * PLOT_MARGIN_PX) / xRange.extent;
  const yScale = (height - 2 * PLOT_MARGIN_PX) / yRange.extent;
  const scale = Math.min(xScale, yScale);
  const radius = filtered.length > CROWDED_PLOT_DOTS ? 1.5 : 3.5;
  dots = [];
  for (const [index, object] of filtered.entries()) {
    const point = plotPoints.get(object);
    if (!point) continue;
    const x = width / 2 + (point.x - xRange.middle) * scale;
    const y = height / 2 + (point.y - yRange.middle) * scale;
    dots.push({ x, y, index });
    const isRejected = decisionOf(object) === "rejected";
    context.fillStyle = isRejected ? REJECTED_DOT_COLOUR : classColours.get(object.class_name);
    context.fillRect(x - radius, y - radius, 2 * radius, 2 * radius);
  }
  if (isMap) drawScaleBar(context, scale, height);
  byId("plot-caption").textContent = plotCaption();
}

// Its length is a power of ten metres.
function drawScaleBar(context, pixelsPerMetre, plotHeight) {
  const metres = 10 ** Math.floor(Math.log10(MAX_SCALE_BAR_PX / pixelsPerMetre));
  const lengthPx = metres * pixelsPerMetre;
  context.fillStyle = TEXT_COLOUR;
  context.font = "12px system-ui, sans-serif";
  context.fillRect(10, plotHeight - 10, lengthPx, 2);
  context.fillText(`${metres} m`, 16 + lengthPx, plotHeight - 5);
}

function plotCaption() {
  let caption = isMap ? "On the ground, north up." : "No positions are known, so these are places in the picture.";
  const unlocated = filtered.length - dots.length;
  if (unlocated > 0) caption += ` ${unlocated} have no position.`;
  return `${caption} Click a dot to see its object.`;
}

// Export

function csvCell(value) {
  if (typeof value !== "string") return value ?? "";
  const looksLikeFormula = /^\s*[=+\-@]/.test(value); // a spreadsheet would run it
  const text = looksLikeFormula ? `'${value}` : value;
  return `"${text.replaceAll('"', '""')}"`;
}

const csvLine = (values) => values.map(csvCell).join(",") + "\r\n";

function download(fileName, mimeType, text) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: mimeType }));
  link.download = fileName;
  link.click();
}

function exportCsv() {
  let text = "\ufeff" + csvLine(tableFields); // Excel reads UTF-8 only after a byte order mark
  for (const object of objectsThatAre("kept")) {
    text += csvLine(tableFields.map((field) => object[field]));
  }
  download("kept.csv", "text/csv", text);
}

function geoJsonFeature(object) {
  return {
    type: "Feature",
    geometry: { type: "Point", coordinates: [object.longitude, object.latitude] },
    properties: Object.fromEntries(tableFields.map((field) => [field, object[field]])),
  };
}

function exportGeoJson() {
  const features = objectsThatAre("kept").filter(hasPosition).map(geoJsonFeature);
  download("kept.geojson", "application/geo+json", JSON.stringify({ type: "FeatureCollection", features }));
}

// Events

function addClassCheckbox(name) {
  const checkbox = document.createElement("input");
  checkbox.type = "checkbox";
  checkbox.checked = true;
  checkbox.style.accentColor = classColours.get(name);
  checkbox.onchange = () => {
    if (checkbox.checked) hiddenClasses.delete(name);
    else hiddenClasses.add(name);
    applyFilters();
  };
  const label = document.createElement("label");
  label.append(checkbox, ` ${name} (${classCounts.get(name)})`);
  byId("classes").append(label);
}

function keepUndecidedOnPage() {
  const undecided = objectsOnPage().filter((object) => decisionOf(object) === "undecided");
  const ids = undecided.map((object) => object.id);
  decide(ids, "kept");
}

function onPlotClick({ offsetX, offsetY }) {
  const distance = (dot) => Math.hypot(dot.x - offsetX, dot.y - offsetY);
  const nearby = dots.filter((dot) => distance(dot) < CLICK_RADIUS_PX);
  nearby.sort((a, b) => distance(a) - distance(b));
  if (nearby.length > 0) focusCard(nearby[0].index);
}

function onClick({ target }) {
  const card = target.closest("article");
  const decision = target.dataset.decision;
  if (decision) {
    const isSecondClick = card.className === decision;
    decide([card.dataset.id], isSecondClick ? "undecided" : decision);
  } else if (byId("enlarged").open) {
    byId("enlarged").close();
  } else if (target.closest(".picture")) {
    enlarge(filtered[indexOfCard(card)]);
  }
}

// How many cards an arrow key moves by. Undefined for any other key.
function arrowStep(key) {
  const columns = getComputedStyle(byId("cards")).gridTemplateColumns.split(" ").length;
  const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns };
  return steps[key];
}

function onKeyDown(event) {
  const nothingHasFocus = event.target === document.body;
  const card = nothingHasFocus ? byId("cards").firstElementChild : event.target.closest("article");
  if (!card || event.ctrlKey || event.metaKey || event.altKey) return;

  const index = indexOfCard(card);
  const decision = DECISION_KEYS[event.key.toLowerCase()];
  const step = arrowStep(event.key);
  if (decision) {
    decide([card.dataset.id], decision);
    focusCard(index + 1);
  } else if (step) {
    focusCard(index + step);
  } else if (event.key === "Enter" && event.target === card) {
    enlarge(filtered[index]);
  } else {
    return;
  }
  event.preventDefault();
}

// Another tab has saved decisions. Without this, this tab would later save its older ones over them.
function onStorageChange() {
  decisions = loadDecisions();
  showDecisions();
}

for (const name of classNames) addClassCheckbox(name);
for (const id of ["min-confidence", "decision-filter", "order"]) byId(id).oninput = applyFilters;
byId("previous").onclick = () => showPage(page - 1);
byId("next").onclick = () => showPage(page + 1);
byId("keep-undecided").onclick = keepUndecidedOnPage;
byId("export-csv").onclick = exportCsv;
byId("export-geojson").onclick = exportGeoJson;
byId("export-geojson").hidden = !isMap;
byId("plot").onclick = onPlotClick;
addEventListener("click", onClick);
addEventListener("keydown", onKeyDown);
addEventListener("storage", onStorageChange);
addEventListener("resize", drawPlot);
applyFilters();
