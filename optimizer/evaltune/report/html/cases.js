// Draws the cases that pass the filters, a page at a time. Users' text only ever becomes a text node.
const { cases, texts } = JSON.parse(document.getElementById("data").textContent);
const [search, show, tag, label, metric, count, rows, more] =
  ["search", "show", "tag", "label", "metric", "count", "rows", "more"].map((id) => document.getElementById(id));
const PAGE = 50, TIE = 1e-9, MOST_CHOICES = 500, MOST_INDENTS = 8, FEW_SCORES = 4;

const make = (name, className, ...children) => {
  const element = document.createElement(name);
  if (className) element.className = className;
  element.append(...children);
  return element;
};
const last = (each) => each.sides.at(-1);
const gain = ({ sides }) => (sides.some((side) => side.quality === null) ? 0 : sides.at(-1).quality - sides[0].quality);
const score = (value) => (value === null ? "–" : value.toFixed(2));
const facts = (pairs) => make("dl", "", ...pairs.flatMap(([title, ...content]) => [make("dt", "", title), make("dd", "", ...content)]));
const paragraph = (text, className = "") => make("p", `text ${className}`, text);

const offer = (select, numbersOf, fewest = 1) => {
  const counts = new Map();
  for (const each of cases) for (const number of numbersOf(each)) counts.set(number, (counts.get(number) ?? 0) + 1);
  const common = [...counts].sort((a, b) => b[1] - a[1]).slice(0, MOST_CHOICES);
  const useful = common.length > 0 && (counts.size <= MOST_CHOICES || common[0][1] >= fewest);
  common.sort((a, b) => texts[a[0]].localeCompare(texts[b[0]]));
  if (useful) select.append(...common.map(([number, n]) => new Option(`${texts[number].slice(0, 80)} (${n})`, number)));
  select.parentElement.hidden = !useful;
};
const lost = (each) => last(each).metrics.filter(([, value]) => value < 1).map(([name]) => name);
const labels = (each) => each.expected.slice(0, 1).filter((number) => texts[number].length <= 80);
offer(tag, (each) => each.tags);
offer(label, labels, 2);
offer(metric, lost);

const KINDS = {
  all: () => true,
  failures: (each) => last(each).quality === null || last(each).quality < 1 - TIE,
  errors: (each) => last(each).failure,
  broken: (each) => gain(each) < -TIE,
  fixed: (each) => gain(each) > TIE,
};
const folded = [];
const searched = (each) => [
  each.name, each.input, ...each.tags, ...each.expected, ...each.files.map(([name]) => name),
  ...each.sides.flatMap((side) => [side.answer, side.failure, ...side.reasons.map(([, why]) => why)]),
  ...each.sides.flatMap((side) => side.steps.flatMap(([, parts]) => parts.map(([, text]) => text))),
];
const holds = (each, words) => {
  const all = searched(each).map((number) => (folded[number] ??= texts[number].toLowerCase()));
  return words.every((word) => all.some((text) => text.includes(word)));
};

const file = ([name, stored]) => {
  if (!stored) return paragraph(texts[name], "soft");
  const shown = stored.endsWith(".pdf") ? texts[name] : Object.assign(make("img"), { src: `../media/${stored}`, alt: texts[name] });
  return Object.assign(make("a", "file", shown), { href: `../media/${stored}` });
};
const step = ([title, parts]) =>
  make("details", "call", make("summary", "", make("bdi", "", texts[title])), facts(parts.map(([name, text]) => [name, paragraph(texts[text])])));
// The expected JSON and the answer's are laid out alike. Only spaces change, so that a number stays as it was written.
const laidOut = (text) => {
  if (!/^\s*[[{]/.test(text) || text.length < 40) return text;
  try { JSON.parse(text); } catch { return text; }
  let depth = 0;
  const line = (step) => "\n" + "  ".repeat(Math.min((depth += step), MOST_INDENTS));
  return text.replace(/"(?:[^"\\]|\\.)*"|\[\s*\]|\{\s*\}|[[\]{},:]|\s+/g, (token) => {
    if (token === "[" || token === "{") return token + line(1);
    if (token === "]" || token === "}") return line(-1) + token;
    return token === "," ? token + line(0) : token === ":" ? ": " : token.trim();
  });
};
const answer = (title, side) =>
  make("div", "",
    make("h4", "", `${title}, ${score(side.quality)}`),
    paragraph(laidOut(texts[side.answer])),
    ...(side.failure ? [paragraph(texts[side.failure], "bad")] : []),
    ...side.reasons.map(([name, why]) => paragraph(`${texts[name]}: ${texts[why]}`, scoreOf(side, name) < 1 ? "bad note" : "soft note")));
const scoreOf = (side, metric) => side.metrics.find(([name]) => name === metric)?.[1];
const scores = ({ metrics }) => {
  const shown = metrics.filter(([, value]) => value !== 1 || metrics.length <= FEW_SCORES);
  const rest = shown.length < metrics.length ? [`${shown.length ? "the others" : "all"} 1.00`] : [];
  return paragraph([...shown.map(([name, value]) => `${texts[name]} ${score(value)}`), ...rest].join(" · "), "soft");
};

const body = (each) => {
  const titles = each.sides.length > 1 ? ["A", "B"] : ["Answer"];
  const of = (what, index) => (each.sides.length > 1 ? `${what} of ${titles[index]}` : what);
  const expected = make("div", "",
    make("h4", "", each.expected.length > 1 ? "Expected: any of" : "Expected"),
    ...each.expected.map((number) => paragraph(laidOut(texts[number]))));
  const answers = each.sides.map((side, index) => answer(titles[index], side));
  return facts([
    ["Input", ...each.files.map(file), paragraph(texts[each.input])],
    ...(each.tags.length ? [["Tags", paragraph(each.tags.map((number) => texts[number]).join(", "))]] : []),
    ["Result", make("div", "sides", ...(each.expected.length ? [expected] : []), ...answers)],
    ...each.sides.map((side, index) => [of("Scores", index), scores(side)]),
    ...each.sides.flatMap((side, index) => (side.steps.length ? [[of("Steps", index), ...side.steps.map(step)]] : [])),
  ]);
};
const row = (each, open) => {
  const tone = gain(each) < -TIE || (each.sides.length === 1 && KINDS.failures(each)) ? "bad" : gain(each) > TIE ? "good" : "soft";
  const summary = make("summary", "",
    make("bdi", "", texts[each.name]),
    make("bdi", "soft", texts[each.input].slice(0, 200)),
    make("span", "soft", each.sides.length > 1 ? `${score(each.sides[0].quality)} →` : last(each).failure ? "error" : ""),
    make("span", tone, score(last(each).quality)));
  const details = make("details", "case", summary);
  const fill = () => details.children.length === 1 && details.append(body(each));
  details.ontoggle = fill;
  if ((details.open = open)) fill();
  return details;
};

let found = [];
const draw = () => {
  const start = rows.children.length;
  rows.append(...found.slice(start, start + PAGE).map((each, index) => row(each, start + index < 3)));
  more.hidden = rows.children.length >= found.length;
};
const filter = () => {
  const words = search.value.normalize().toLowerCase().split(/\s+/).filter(Boolean);
  const has = (select, numbers) => !select.value || numbers.includes(Number(select.value));
  found = cases.filter((each) =>
    KINDS[show.value](each) && has(tag, each.tags) && has(label, labels(each)) &&
    (!metric.value || has(metric, lost(each))) && (!words.length || holds(each, words)));
  count.textContent = `${found.length.toLocaleString("en")} of ${cases.length.toLocaleString("en")} cases`;
  rows.replaceChildren();
  draw();
};
for (const control of [search, show, tag, label, metric]) control.oninput = filter;
more.onclick = draw;
filter();
