// The HTTP API client, authenticated with the session token in localStorage.

const SESSION_STORAGE_KEY = "hansa-session";

export class RequestError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

const getSession = () => JSON.parse(localStorage.getItem(SESSION_STORAGE_KEY) ?? "null");

async function fetchResponse(method, path, body, signal) {
  const headers = { Authorization: `Bearer ${getSession()?.secret}`, "Content-Type": "application/json" };
  const response = await fetch(`/api/v1${path}`, { method, headers, body: body && JSON.stringify(body), signal });
  if (!response.ok) throw new RequestError(response.status, (await response.json()).error);
  return response;
}

export const sendRequest = async (method, path, body) => (await fetchResponse(method, path, body)).json();

export function getJson(path, query = {}) {
  const parameters = Object.entries(query).filter(([, value]) => value);
  return sendRequest("GET", `${path}?${new URLSearchParams(parameters)}`);
}

/** Yields the response body of `path` as text chunks. */
export async function* streamText(path, signal) {
  const reader = (await fetchResponse("GET", path, undefined, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let chunk; !(chunk = await reader.read()).done; ) yield chunk.value;
  } finally {
    reader.cancel().catch(() => {});
  }
}

export const getJobPath = (id) => `/jobs/${encodeURIComponent(id)}`;
export const isSignedIn = () => getSession() !== null;
export const clearSession = () => localStorage.removeItem(SESSION_STORAGE_KEY);

export async function signIn(secret) {
  localStorage.setItem(SESSION_STORAGE_KEY, JSON.stringify(await sendRequest("POST", "/session", { secret })));
}

export async function signOut() {
  await sendRequest("DELETE", `/tokens/${getSession().token.id}`).finally(clearSession);
}
