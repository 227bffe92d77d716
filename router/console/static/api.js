// Calls the router with the user's API key. The key is kept until the tab is closed.

import { byId } from "./dom.js";

const KEY_NAME = "baton-api-key";
const TIMEOUT_MS = 10000;

export class RouterError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function call(path, options = {}) {
  const key = sessionStorage.getItem(KEY_NAME);
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new RouterError(response.status, body?.error?.message ?? `The router answered with status ${response.status}.`);
}

// Asks the user for a key until the router accepts one.
export async function getJson(path, whoseKey) {
  for (;;) {
    try {
      const response = await call(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
      const body = await response.json();
      byId("content").hidden = false;
      return body;
    } catch (error) {
      if (error.status !== 401 && error.status !== 403) throw error;
      const refusal = sessionStorage.getItem(KEY_NAME) ? "That key was refused. " : "";
      await askForKey(`${refusal}This page needs ${whoseKey}.`);
    }
  }
}

function askForKey(message) {
  const form = byId("key-form");
  byId("content").hidden = true;
  byId("key-message").textContent = message;
  form.hidden = false;
  byId("key").focus();
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      // A header cannot hold other characters, and no key has them.
      sessionStorage.setItem(KEY_NAME, byId("key").value.trim().replace(/[^!-~]/g, "?"));
      form.reset();
      form.hidden = true;
      resolve();
    };
  });
}
