export const $ = (id) => document.getElementById(id);
export const describe = (error) => (error instanceof TypeError ? "The server cannot be reached." : error.message);

export async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) askForKey(Boolean(key));
  const answer = await response.json().catch(() => null);
  throw new Error(answer?.error?.message ?? `The server answered ${response.status}.`);
}

export function askForKey(wasWrong) {
  sessionStorage.removeItem("key");
  document.querySelector("main").hidden = true;
  $("unlock").hidden = false;
  $("key-error").textContent = wasWrong ? "That key was refused." : "";
  $("key").select();
}

export async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const whole = (rest + chunk.value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}
