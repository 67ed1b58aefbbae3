// What the schema says of a field, and whether typed text fits it. A value is held as its JSON text.

const { schema, schemaId, documents } = JSON.parse(document.getElementById("data").textContent);

function branches(nodes, found = new Set()) {
  for (const node of nodes) {
    if (!node || typeof node !== "object" || found.has(node)) continue;
    found.add(node);
    const target = node.$ref && (node.$ref === "#" ? schema : schema.$defs[node.$ref.split("/").pop()]);
    branches([target, node.anyOf, node.oneOf, node.allOf].flat(), found);
  }
  return [...found];
}

function kindOf(given) {
  const nodes = branches(given);
  const objects = nodes.filter((node) => node.properties);
  const types = new Set(nodes.flatMap((node) => node.type ?? []));
  const listed = nodes.flatMap((node) => node.enum ?? ("const" in node ? [node.const] : []));
  const members = [...new Set(objects.flatMap((node) => Object.keys(node.properties)))];
  return {
    nodes,
    types,
    members,
    options: [...listed, ...(types.has("boolean") ? [true, false] : [])].map((one) => JSON.stringify(one)),
    isText: nodes.some((node) => [node.type].flat().includes("string") && !node.enum && !("const" in node)),
    isNullable: types.has("null") || listed.includes(null) || !(types.size || listed.length),
    isTuple: nodes.some((node) => node.prefixItems),
    hasFreeKeys: !members.length || nodes.some((node) => node.additionalProperties || node.patternProperties),
    requires: (key) => objects.length > 0 && objects.every((node) => node.required?.includes(key)),
    child: (key) =>
      nodes.flatMap((node) =>
        typeof key === "number"
          ? [node.prefixItems?.[key] ?? node.items]
          : Object.hasOwn(node.properties ?? {}, key)
            ? [node.properties[key]]
            : [node.additionalProperties, ...Object.values(node.patternProperties ?? {})],
      ),
  };
}

const CLOCK = String.raw`([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[-+]\d\d:\d\d)?`;
const isDay = (text) => new Date(text).toJSON()?.slice(0, 10) === text;

function matches(pattern, text) {
  try {
    return new RegExp(pattern, "u").test(text);
  } catch {
    return true; // not every dialect is JavaScript's, and the labels are checked again when read
  }
}

function bounds(number, node) {
  if (number < node.minimum || number <= node.exclusiveMinimum) return "That is below the field's minimum.";
  if (number > node.maximum || number >= node.exclusiveMaximum) return "That is above the field's maximum.";
}

// What is wrong with typed text, by type.
const CHECKS = {
  integer: (text, node) =>
    /^-?(0|[1-9]\d*)$/.test(text) ? bounds(+text, node) : "Type a number such as 1234.",
  number: (text, node) =>
    /^-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?$/i.test(text)
      ? bounds(+text, node)
      : "Type a number such as 1234.5.",
  string(text, { format, pattern, minLength, maxLength }) {
    const isMoment = isDay(text.slice(0, 10)) && matches(`^T${CLOCK}$`, text.slice(10));
    if (format === "date" && !isDay(text)) return "Type a date such as 2025-06-30.";
    if (format === "time" && !matches(`^${CLOCK}$`, text)) return "Type a time such as 14:30:00Z.";
    if (format === "date-time" && !isMoment) return "Type a date and time such as 2025-06-30T14:30:00Z.";
    if (pattern && !matches(pattern, text)) return `That does not match ${pattern}`;
    if ([...text].length < minLength || [...text].length > maxLength) return "That is too short or too long.";
  },
};

// What a person typed, as JSON. Throws a message if it does not fit.
function parsed(typed, kind) {
  const text = typed.trim();
  if (!text) return "null";
  const option = kind.options.find((one) => shown(one).toLowerCase() === text.toLowerCase());
  if (option) return kind.options.find((one) => shown(one) === text) ?? option;
  const problems = [];
  for (const node of kind.nodes.filter((one) => !one.enum && !("const" in one))) {
    for (const type of [node.type].flat().filter((one) => Object.hasOwn(CHECKS, one))) {
      const problem = CHECKS[type](text, node);
      if (!problem) return type === "string" ? JSON.stringify(text) : text;
      problems.push(problem);
    }
  }
  if (problems.length) throw problems[0];
  if (kind.options.length) throw "That is none of the options.";
  try {
    JSON.parse(text);
    return text.replace(/\n/g, " ");
  } catch {
    if (kind.types.size) throw "Type this value as JSON.";
    return JSON.stringify(text);
  }
}

const pointerTo = (pointer, key) => `${pointer}/${String(key).replace(/~/g, "~0").replace(/\//g, "~1")}`;
const shown = (json) => (json[0] === '"' ? JSON.parse(json) : json === "null" ? "" : json);
