// A person's work on one text. Pointers keep their indices when an item is removed.

const EMPTY = ["null", '""', "[]", "{}"];

function load(key) {
  try {
    return JSON.parse(localStorage.getItem(key));
  } catch {
    return null;
  }
}

let isUnsaved = false;
function store(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
  } catch {
    isUnsaved = true;
    say("This browser cannot keep your work. Download it before you leave.");
  }
}

const keyOf = (doc) => `constrained_gen:${schemaId}:${doc.id}`;
const workOf = (doc) => (doc.work ??= load(keyOf(doc)) ?? { checked: [], edits: {}, added: {}, removed: [] });

// An answer with that work, as a tree. It has a node for each field that the schema offers.
function treeOf(doc) {
  const work = workOf(doc);
  const checked = new Set(work.checked);
  function build(layout, nodes, node, absent) {
    const kind = kindOf(nodes);
    const { pointer } = node;
    Object.assign(node, { kind, ...doc.fields[pointer], isChecked: work.isDone || checked.has(pointer) });
    const is = (type) =>
      kind.types.has(type) && [...kind.types].every((one) => one === type || one === "null");
    node.isList = layout == null ? is("array") : Array.isArray(layout);
    // A recursive schema has no end, so absent objects are opened only so deep.
    const isObject =
      layout == null ? absent < 3 && (is("object") || kind.members.length) : typeof layout === "object";
    if (!node.isList && !isObject) {
      node.json = work.edits[pointer] ?? doc.values[pointer] ?? "null";
      return Object.assign(node, { isRow: true, isEmpty: EMPTY.includes(node.json) });
    }
    const own = node.isList ? [...(layout ?? []).keys()] : [...kind.members, ...Object.keys(layout ?? {})];
    node.keys = [...new Set([...own, ...(work.added[pointer] ?? [])])];
    node.children = node.keys
      .map((key) => {
        const name = node.isList ? `${node.name} ${key + 1}` : node.name ? `${node.name} › ${key}` : key;
        const child = {
          pointer: pointerTo(pointer, key),
          key,
          name,
          parent: node,
          isRequired: kind.requires(key),
        };
        const inner = layout != null && Object.hasOwn(layout, key) ? layout[key] : undefined;
        return build(inner, kind.child(key), child, layout == null && !node.isList ? absent + 1 : 0);
      })
      .filter((child) => !work.removed.includes(child.pointer));
    node.isOpen = node.isRow = node.isList ? !kind.isTuple : kind.hasFreeKeys;
    return Object.assign(node, { isEmpty: node.children.every((child) => child.isEmpty) });
  }
  return build(doc.layout, [schema], { pointer: "", name: "", isRequired: true }, 0);
}

const doubt = (field) => (field.confidence ?? 1) + (field.review ? 0 : 1);
const least = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);
const isDoubtful = (field) => field.review ?? field.confidence < 0.5;

// The doubtful first, with the fields of one item together.
function rowsOf(node) {
  const groups = (node.children ?? []).map(rowsOf).map((rows) => [least(rows.map(doubt)), rows]);
  const rows = groups.sort((a, b) => a[0] - b[0]).flatMap((group) => group[1]);
  return node.isRow ? [...rows, node] : rows;
}

// Undefined if it is left out. Required fields that have no value go to `lacking`.
function serialized(doc, node, lacking) {
  if (node.isEmpty && !node.parent?.kind.isTuple) {
    const before = workOf(doc).edits[node.pointer] ?? doc.values[node.pointer];
    const written = node.isList && before === "[]" ? "[]" : node.kind.isNullable ? "null" : undefined;
    if (node.parent?.isList) return undefined;
    if (!node.isRequired) return before && written;
    if (written) return written;
  }
  if (!node.children) {
    if (node.json !== "null" || node.kind.isNullable) return node.json;
    if (node.kind.nodes.some((one) => one.type === "string" && !one.enum && !CHECKS.string("", one)))
      return '""';
    return void lacking.push(node);
  }
  const parts = node.children.flatMap((child) => {
    const json = serialized(doc, child, lacking);
    return json === undefined ? [] : node.isList ? json : `${JSON.stringify(child.key)}: ${json}`;
  });
  return node.isList ? `[${parts.join(", ")}]` : `{${parts.join(", ")}}`;
}
