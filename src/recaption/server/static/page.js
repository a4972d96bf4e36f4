// Text from users and from the model reaches the document only as text nodes.
import { $, askForKey, call, describe, lines } from "./common.js";
import { offerPictures } from "./picture.js";

const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const STATES = {
  ready: "Ready",
  loading: "Loading the model",
  failed: "Engine failed",
  stopped: "Stopping",
  offline: "No connection",
};
const EXAMPLES = {
  caption: [
    "A brown dog runs along a sandy beach at sunset. Its fur is wet, and it carries a red ball in its mouth. " +
      "Behind it, small waves break on the shore under an orange sky with a few thin clouds.",
    "An overhead view shows a wooden table with a bowl of ramen in the center. The bowl holds noodles, half a " +
      "boiled egg and sliced green onions. To the right, a pair of black chopsticks rests on a folded napkin.",
  ],
  laion_2b: ["Golden Gate Bridge in morning fog, San Francisco | stock photo"],
  laion_coco: ["A red bridge rises above the clouds."],
  dense_caption: ["A cyclist rides down a forest trail, jumps over a log and stops beside a stream."],
  background_caption: ["Tall pine trees line a narrow dirt path in morning light."],
  main_object_caption: ["The cyclist wears a yellow helmet and rides a black mountain bike."],
};

const drafts = new Map(); // What was typed, by field name, so that changing the recipe loses nothing.
let recipes = [];
let running = null;
let finished = [];

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

async function refresh() {
  const state = await fetch("health")
    .then(async (response) => (await response.json()).status)
    .catch(() => "offline");
  if ($("state").dataset.state !== state) {
    $("state").dataset.state = state;
    $("state").textContent = STATES[state];
    $("engine").hidden = true; // A server that comes back may have another model.
  }
  if (!$("unlock").hidden) return;
  try {
    if (!recipes.length) await loadRecipes();
    document.querySelector("main").hidden = false;
    if (state === "ready" && $("engine").hidden) await loadModel();
  } catch {
    // The status or the key form shows why, and the next refresh tries again.
  }
}

async function loadRecipes() {
  const answer = await (await call("recipes")).json();
  recipes = answer.recipes;
  $("recipe").replaceChildren(...recipes.map(({ name }) => new Option(name, name)));
  $("recipe").value = answer.default;
  showRecipe();
}

async function loadModel() {
  const [model] = (await (await call("v1/models")).json()).data;
  $("model").textContent = model.id;
  $("precision").textContent = model.precision;
  $("kernels").textContent = model.kernels;
  $("engine").hidden = false;
  $("picture").hidden = !model.takes_images;
}

const chosenRecipe = () => recipes[$("recipe").selectedIndex];

function showRecipe() {
  const { description, fields, options } = chosenRecipe();
  $("about").textContent = description;
  $("max-words").placeholder = options.max_words ?? "any";
  $("example").hidden = !fields.every(({ name }) => Object.hasOwn(EXAMPLES, name));
  $("fields").replaceChildren(...fields.map((field) => fieldEditor(field, fields.length)));
  showTally();
}

// A long line wraps, so the box alone does not show where one item ends.
function showTally() {
  const recipe = chosenRecipe();
  const joins = recipe.fields.length > 1 && $("by-line").checked;
  const note = joins ? ". The same line of each box makes one item." : "";
  $("tally").textContent = plural(readItems(recipe).length, "item") + note;
}

function fieldEditor({ name, optional }, siblings) {
  const editor = $("field").content.cloneNode(true);
  const [label, area] = editor.children;
  area.id = label.htmlFor = `field-${name}`;
  label.textContent = (name === "caption" ? "Captions" : name) + (optional ? " (optional)" : "");
  area.rows = siblings > 1 ? 3 : 11;
  area.value = drafts.get(name) ?? "";
  area.addEventListener("input", () => drafts.set(name, area.value));
  return editor;
}

// Line n of every field makes one item.
function readItems({ fields }) {
  const texts = fields.map(({ name }) => drafts.get(name) ?? "");
  const columns = texts.map((text) => ($("by-line").checked ? text.split("\n") : [text]));
  const length = Math.max(...columns.map((column) => column.length));
  return Array.from({ length }, (_, row) => fields.map(({ name }, at) => [name, columns[at][row] ?? ""]))
    .filter((pairs) => pairs.some(([, text]) => text.trim()))
    .map(Object.fromEntries);
}

function named(name, text) {
  return element("p", "", element("span", "name", name), text);
}

function waitingRow(item) {
  const row = $("result").content.firstElementChild.cloneNode(true);
  const pairs = Object.entries(item);
  const source = pairs.length > 1 ? pairs.map(([name, text]) => named(name, text)) : [pairs[0][1]];
  row.querySelector(".before .text").append(...source);
  return row;
}

function outcome(result, output) {
  if (result.status === "failed") {
    const why = element("p", "", element("span", "pill reason", result.reason), result.detail ?? "");
    return result.last_text ? [why, named("Rejected answer", result.last_text)] : [why];
  }
  if (output === "qa") return result.value.map(({ question, answer }) => named(question, answer));
  return [output === "json" ? JSON.stringify(result.value, null, 2) : result.text];
}

function showResult(row, result, output) {
  const words = (count) => (count === null ? "" : plural(count, "word"));
  const attempts = result.attempts > 1 ? plural(result.attempts, "attempt") : "";
  row.dataset.status = result.status;
  row.querySelector(".before .count").textContent = words(result.source_words);
  row.querySelector(".after .count").textContent = [attempts, words(result.words)].filter(Boolean).join(" · ");
  row.querySelector(".after .text").replaceChildren(...outcome(result, output));
}

async function streamResults(recipe, captions, signal) {
  const maxWords = $("max-words").valueAsNumber || null;
  const request = { recipe: recipe.name, captions, checks: $("checks").checked, max_words: maxWords, stream: true };
  const response = await call("rewrite", { method: "POST", body: JSON.stringify(request), signal });
  const rows = captions.map(waitingRow);
  const results = (finished = []);
  const start = performance.now();
  $("results").replaceChildren(...rows);
  $("summary").textContent = `Rewriting ${plural(rows.length, "item")}…`;
  $("nothing").hidden = $("download").hidden = true;
  Object.assign($("progress"), { max: rows.length, value: 0, hidden: false });
  if ($("output").getBoundingClientRect().top > innerHeight / 2) $("output").scrollIntoView();
  try {
    for await (const text of lines(response)) {
      const line = JSON.parse(text);
      if (line.error) throw new Error(line.error.message);
      if (line.usage) return;
      showResult(rows[line.index], line, recipe.output);
      $("progress").value = results.push({ source: captions[line.index], ...line });
    }
    throw new Error("The connection was lost.");
  } finally {
    showSummary(rows, (performance.now() - start) / 1000);
  }
}

function showSummary(rows, seconds) {
  const having = (status) => rows.filter((row) => row.dataset.status === status);
  const left = having("waiting");
  for (const row of left) row.querySelector(".after .text").textContent = "Not finished.";
  const counts = [`${having("ok").length} rewritten`, `${having("failed").length} failed`];
  if (left.length) counts.push(`${left.length} not finished`);
  $("summary").textContent = `${counts.join(", ")} in ${seconds.toFixed(1)} s`;
  $("progress").hidden = true;
  $("download").hidden = !finished.length;
}

async function rewrite(recipe, captions) {
  if (running) return;
  $("error").textContent = "";
  running = new AbortController();
  $("stop").hidden = false;
  try {
    await streamResults(recipe, captions, running.signal);
  } catch (error) {
    if (!running.signal.aborted) $("error").textContent = describe(error);
  } finally {
    running = null;
    if (document.activeElement === $("stop")) $("submit").focus();
    $("stop").hidden = true;
  }
}

$("request").addEventListener("submit", (event) => {
  event.preventDefault();
  const captions = readItems(chosenRecipe());
  if (captions.length) return rewrite(chosenRecipe(), captions);
  $("error").textContent = "Paste at least one caption.";
  $("fields").querySelector("textarea").focus();
});

offerPictures((caption) => {
  if (chosenRecipe().fields.length > 1) {
    $("recipe").selectedIndex = recipes.findIndex(({ fields }) => fields.length === 1);
    showRecipe();
  }
  rewrite(chosenRecipe(), [{ [chosenRecipe().fields[0].name]: caption }]);
});

$("request").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("request").requestSubmit();
});
$("recipe").addEventListener("change", showRecipe);
for (const id of ["fields", "by-line"]) $(id).addEventListener("input", showTally);
$("stop").addEventListener("click", () => running?.abort());

$("example").addEventListener("click", () => {
  const names = chosenRecipe().fields.map(({ name }) => name);
  const typed = names.map((name) => (drafts.get(name) ?? "").trimEnd());
  const height = Math.max(...typed.map((text) => (text ? text.split("\n").length : 0)));
  names.forEach((name, at) => {
    const gap = height ? "\n".repeat(height + 2 - typed[at].split("\n").length) : ""; // Keeps the fields aligned.
    drafts.set(name, typed[at] + gap + EXAMPLES[name].join("\n\n"));
  });
  showRecipe();
});

$("download").addEventListener("click", () => {
  const lines = [...finished].sort((a, b) => a.index - b.index).map((result) => `${JSON.stringify(result)}\n`);
  const href = URL.createObjectURL(new Blob(lines, { type: "application/x-ndjson" }));
  Object.assign(document.createElement("a"), { href, download: "captions.jsonl" }).click();
  URL.revokeObjectURL(href);
});

$("unlock").addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  if (!/^[ -~]+$/.test(key)) return askForKey(true); // No key has other characters, and no header can.
  sessionStorage.setItem("key", key);
  $("unlock").hidden = true;
  await refresh();
  if ($("unlock").hidden) $("recipe").focus();
});

for (;;) {
  await refresh();
  await new Promise((wake) => setTimeout(wake, $("state").dataset.state === "ready" ? 5000 : 1000));
}
