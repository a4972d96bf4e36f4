// Captions a dropped, pasted or chosen picture. What the model writes reaches the document only as text.
import { $, call, describe, lines } from "./common.js";

const SAMPLING = { temperature: 0, max_tokens: 256, stop: "\n\n" }; // As `recaption caption` has it.
let picture = null; // As a data: URL.
let running = null;

const canSee = () => !$("picture").hidden && !document.querySelector("main").hidden;
const hasFiles = (event) => event.dataTransfer.types.includes("Files");

function readUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

async function show(file) {
  const url = await readUrl(file);
  $("drop-hint").textContent = file.name;
  $("preview").src = url;
  return url;
}

async function streamCaption(url, signal) {
  const content = [
    { type: "image_url", image_url: { url } },
    { type: "text", text: $("question").value },
  ];
  const request = { messages: [{ role: "user", content }], ...SAMPLING, stream: true };
  const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(request), signal });
  let text = "";
  for await (const line of lines(response)) {
    signal.throwIfAborted();
    if (!line.startsWith("data: {")) continue;
    const { error, choices } = JSON.parse(line.slice("data: ".length));
    if (error) throw new Error(error.message);
    text += choices[0].delta.content;
    $("seen").textContent = text.trim();
    if (!choices[0].finish_reason) continue;
    if (!text.trim()) throw new Error("The model wrote nothing.");
    return choices[0].finish_reason;
  }
  throw new Error("The connection was lost.");
}

// Without a file, it asks about the last picture again.
async function caption(file) {
  running?.abort();
  const { signal } = (running = new AbortController());
  const start = performance.now();
  if (file) picture = show(file);
  $("seen").textContent = $("picture-error").textContent = "";
  $("picture-state").textContent = "Looking…";
  $("describe").disabled = false;
  $("go-on").disabled = true;
  try {
    const ending = await streamCaption(await picture, signal);
    const seconds = ((performance.now() - start) / 1000).toFixed(1);
    $("picture-state").textContent = `Captioned in ${seconds} s${ending === "length" ? ", and cut off" : ""}`;
    $("go-on").disabled = false;
  } catch (error) {
    if (signal.aborted) return;
    $("picture-state").textContent = "";
    $("picture-error").textContent = describe(error).replace(/^messages\S*: /, "");
  }
}

export function offerPictures(rewrite) {
  $("file").addEventListener("change", () => {
    if ($("file").files.length) caption($("file").files[0]);
    $("file").value = ""; // Or choosing the same file again would do nothing.
  });
  $("preview").addEventListener("load", () => ($("preview").hidden = false));
  $("preview").addEventListener("error", () => ($("preview").hidden = true)); // The server reads more formats.
  $("picture").addEventListener("submit", (event) => {
    event.preventDefault();
    if (picture) caption();
  });
  $("go-on").addEventListener("click", () => rewrite($("seen").textContent));

  document.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Spreadsheets put a picture of the cells beside their text.
    const isText = types.includes("text/plain") && event.target.matches("textarea, #question");
    if (!canSee() || !files.length || isText) return;
    event.preventDefault();
    caption(files[0]);
  });
  document.addEventListener("dragover", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault(); // Or the browser would leave the page for the file.
    $("drop").classList.add("over");
  });
  document.addEventListener("dragleave", () => $("drop").classList.remove("over"));
  document.addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    $("drop").classList.remove("over");
    if (!canSee()) $("error").textContent = "Pictures need a vision model, loaded and ready.";
    else if (event.dataTransfer.files.length) caption(event.dataTransfer.files[0]);
  });
}
