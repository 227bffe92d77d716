// Shows the router's OpenAPI description: each route, and the fields of its body.

import { getJson } from "./api.js";
import { byId, element } from "./dom.js";

const schemaName = (schema) => schema.$ref.split("/").at(-1);

function describeType(schema) {
  if (schema.$ref) return schemaName(schema);
  if ("const" in schema) return JSON.stringify(schema.const);
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  const options = schema.anyOf ?? schema.oneOf;
  if (options) return options.filter((option) => option.type !== "null").map(describeType).join(" | ");
  if (schema.type === "array") return `[${describeType(schema.items ?? {})}]`;
  return schema.type ?? "any";
}

function referencedNames(schema) {
  if (schema.$ref) return [schemaName(schema)];
  const parts = [...(schema.anyOf ?? schema.oneOf ?? []), schema.items, ...Object.values(schema.properties ?? {})];
  return [...new Set(parts.filter(Boolean).flatMap(referencedNames))];
}

// A schema may refer to itself, so the content is made only when it is opened.
function disclosure(summary, makeContent) {
  const details = element("details", element("summary", summary));
  details.addEventListener("toggle", () => details.append(...makeContent()), { once: true });
  return details;
}

function describeObject(schema, schemas) {
  const required = new Set(schema.required);
  const fields = Object.entries(schema.properties ?? {}).sort(([a], [b]) => required.has(b) - required.has(a));
  const rows = fields.map(([name, field]) => {
    const note = required.has(name) ? "required" : field.default == null ? "" : `default ${JSON.stringify(field.default)}`;
    return element("tr", element("td", element("code", name)), element("td", describeType(field)), element("td.muted", note));
  });
  const header = element("tr", ["Field", "Type", "Note"].map((title) => element("th", title)));
  const table = rows.length ? element("table", header, rows) : element("p", describeType(schema));
  return [table, ...referencedNames(schema).map((name) => disclosure(name, () => describeObject(schemas[name], schemas)))];
}

function describeOperation(method, path, operation, schemas) {
  const summary = [element("span.badge", method.toUpperCase()), " ", element("code", path)];
  const details = disclosure(summary, () => {
    const [[contentType, body] = []] = Object.entries(operation.requestBody?.content ?? {});
    if (!body) return [element("p.muted", "It takes no body.")];
    return [element("p.muted", `The body is ${contentType}.`), ...describeObject(schemas[schemaName(body.schema)], schemas)];
  });
  details.classList.add("card");
  return details;
}

try {
  const api = await getJson("openapi.json", "an API key");
  const baseUrl = new URL("v1", location.href).href;
  byId("content").append(element("p", "Give OpenAI's clients the base URL ", element("code", baseUrl), "."));
  for (const path of Object.keys(api.paths).sort((a, b) => b.startsWith("/v1/") - a.startsWith("/v1/") || a.localeCompare(b))) {
    for (const [method, operation] of Object.entries(api.paths[path])) {
      byId("content").append(describeOperation(method, path, operation, api.components.schemas));
    }
  }
} catch (error) {
  byId("connection").textContent = `The router does not answer. (${error.message})`;
}
