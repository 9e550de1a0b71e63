// A port of fuzzy_core's parsers, RuleScorer and Model.choose_labels. Browser tests check that the results are equal.
const model = JSON.parse(document.getElementById("model").textContent);
const fields = [...document.querySelectorAll("#case input, #case select")];
const result = document.getElementById("result");
const exposureField = document.querySelector("#exposure input");
const colors = result.dataset.colors.split(" ");
const MAX_CLASSES = 6;
const MAX_RULES = 5;
const MILLISECONDS_PER_DAY = 86400000;

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const argmax = (numbers) => numbers.indexOf(Math.max(...numbers));
const applySCurve = (t) => (t <= 0.25 ? 4 * t * t : 1 - (1 - t) * (1 - t) * (4 / 3));

// Parsing. Each parser returns a number, or undefined for invalid text.

const { syntax } = model;
const matchPattern = (pattern, text) => new RegExp(pattern, "u").exec(text);

function parseNumber(rawText, column) {
  const text = rawText.normalize("NFKC").replace(/[\u2212\u2013]/g, "-").replaceAll("\u2019", "'");
  if (/^[-+]?inf(inity)?$/.test(text)) return text[0] === "-" ? -Infinity : Infinity;
  const { before, digits, power, after } = matchPattern(syntax.formatted, text)?.groups ?? {};
  if (!/\d/.test(digits ?? "")) return undefined;
  const signs = `${before}#${after}`.replace(/[\p{Sc} ]/gu, "");
  const currency = text.replace(/\P{Sc}/gu, "");
  const isPercent = signs.includes("%");
  if (!matchPattern(syntax.signs, signs) || (isPercent && power) || (column.unit && currency && currency !== column.unit)) return undefined;
  const parseWith = (mark) => {
    if (!matchPattern(syntax.digits[mark], digits)) return undefined;
    const size = Number(digits.split(mark).map((part) => part.replace(/\D/g, "")).join(".") + (isPercent ? "e-2" : (power ?? "")));
    return /[-(]/.test(signs) ? -size : size;
  };
  const trainingValue = parseWith(column.marks[digits.includes(",") ? "," : "."]) ?? parseWith(".") ?? parseWith(",");
  // The page prints numbers in its own language, without trailing decimal zeros. Text of that form is read as printed,
  // unless only the training notation fits the training range. Thousands always fit a range that reaches them.
  const pageMark = model.separators[1];
  const pageValue = digits.includes(pageMark) && digits.endsWith("0") ? undefined : parseWith(pageMark);
  const isInRange = (value) => value >= column.range[0] && value <= column.range[1];
  const isThousands = !digits.includes(pageMark) && Math.max(...column.range.map(Math.abs)) * (isPercent ? 100 : 1) >= 1000;
  const fitsOnlyTraining = isInRange(trainingValue) && !isInRange(pageValue) && !isThousands;
  return pageValue === undefined || fitsOnlyTraining ? trainingValue : pageValue;
}

function toLocalSeconds(unixSeconds, [transitions, offsets]) {
  return unixSeconds + offsets[transitions.filter((transition) => transition <= unixSeconds).length];
}

function toSeconds({ hour = 0, minute = 0, seconds = 0, half }) {
  if (hour > 23) return NaN;
  const hours = half ? (hour % 12) + 12 * (half === "pm") : Number(hour);
  return (hours * 60 + Number(minute)) * 60 + Number(seconds);
}

function parseTime(text) {
  const parts = matchPattern(syntax.time, text)?.groups;
  return parts && parts.hour < 24 ? toSeconds(parts) / 3600 : undefined;
}

function parseDateParts(order, parts, utcOffsets) {
  const isMonthName = (part) => /[a-z]/.test(part);
  const [first, second, third] = [parts.first, parts.second, parts.third].map((part) => Number(isMonthName(part) ? syntax.months[part] : part));
  const isYearFirst = /^\d{4}$/.test(parts.first);
  const isDayFirst = isMonthName(parts.second) || (!isMonthName(parts.first) && (order === "dmy" || parts.gap.includes(".")));
  const fullYear = parts.third.length === 2 ? third + (third < syntax.centuryPivot ? 2000 : 1900) : third;
  const [year, month, day] = isYearFirst ? [first, second, third] : isDayFirst ? [fullYear, second, first] : [fullYear, first, second];
  const date = new Date(0);
  date.setUTCFullYear(year, month - 1, day);
  const zone = (Math.abs(parts.zone_hours ?? 0) * 60 + Number(parts.zone_minutes ?? 0)) * (parts.zone_hours?.[0] === "-" ? -60 : 60);
  const seconds = date.getTime() / 1000 + toSeconds(parts) - zone;
  const value = (1000 * (parts.zone ? toLocalSeconds(seconds, utcOffsets) : seconds)) / MILLISECONDS_PER_DAY;
  const isValid = year > 0 && date.getUTCMonth() === month - 1 && date.getUTCDate() === day && !Number.isNaN(value);
  return isValid && (isYearFirst || parts.third.length > 1) && !(isMonthName(parts.first) && isMonthName(parts.second)) ? value : undefined;
}

function parseDate(rawText, column) {
  const text = syntax.monthForms.reduce((result, [form, firstDay]) => result.replace(new RegExp(form), firstDay), rawText);
  const parts = !matchPattern(syntax.notDate, text) && matchPattern(syntax.date, text)?.groups;
  if (!parts) return undefined;
  const values = { dmy: parseDateParts("dmy", parts, column.utcOffsets), mdy: parseDateParts("mdy", parts, column.utcOffsets) };
  const isAmbiguous = values.dmy !== undefined && values.mdy !== undefined && values.dmy !== values.mdy;
  return isAmbiguous ? values[column.order] : (values.dmy ?? values.mdy);
}

// Returns NaN for a missing value.
function parseValue(rawText, column) {
  if (column.kind === "category") return rawText === "" ? NaN : Number(rawText);
  const text = rawText.normalize("NFC").replaceAll("\u00a0", " ").trim();
  if (column.markers.includes(text) || matchPattern(syntax.placeholder, text.toLowerCase())) return NaN;
  const value = { number: parseNumber, date: parseDate, time: parseTime }[column.kind](text.toLowerCase(), column);
  return column.missingValues.includes(value) ? NaN : value;
}

// Scoring.

function computeMembership(corners, value) {
  const [start, coreStart, coreEnd, end] = corners;
  const up = coreStart === null || value >= coreStart ? 1 : value <= start ? 0 : (value - start) / (coreStart - start);
  const down = coreEnd === null || value <= coreEnd ? 0 : value >= end ? 1 : (value - coreEnd) / (end - coreEnd);
  return model.isSCurve ? applySCurve(up) - applySCurve(down) : up - down;
}

function computeDegree({ corners, members, negated, missingDegree, codes, codeDegrees }, value) {
  if (Number.isNaN(value)) return missingDegree;
  const code = codes.indexOf(value);
  if (code >= 0) return codeDegrees[code];
  if (members) return Number(members.includes(value));
  const degree = corners ? computeMembership(corners, value) : 0;
  return negated ? 1 - degree : degree;
}

function isUnknown(value, { unknownMissing, unknownCategory, otherCode }) {
  return model.neutralUnknowns && (Number.isNaN(value) ? unknownMissing : unknownCategory && value === otherCode);
}

function computeProbabilities(scores) {
  const logits = scores.map((score, label) => model.offsets[label] + model.inference.sharpness * score);
  const largest = Math.max(...logits);
  const weights = model.inference.link === "share" ? scores : logits.map((logit) => Math.exp(logit - largest));
  const total = sum(weights);
  return weights.map((weight) => weight / total);
}

function chooseLabel(probabilities) {
  const { form, label, probability, matrix } = model.decision ?? {};
  if (form === "threshold") {
    const forced = probabilities[label] >= probability ? Infinity : -Infinity;
    return argmax(probabilities.map((value, index) => (index === label ? forced : value)));
  }
  if (form === "costs") {
    return argmax(matrix.map((_, chosen) => -sum(matrix.map((costs, actual) => costs[chosen] * probabilities[actual]))));
  }
  return argmax(probabilities);
}

function computePrediction(score) {
  const raw = score + model.offsets[0];
  const prediction = model.inference.link === "log" ? Math.exp(raw) : raw;
  const { low, high, power = 0, floor } = model.regression.intervals ?? {};
  return { prediction, ends: [low, high].map((offset) => Math.max(prediction + offset * prediction ** power, floor ?? -Infinity)) };
}

function scoreValues(values) {
  const degrees = model.conditions.map((condition) => computeDegree(condition, values[condition.column]));
  const conjoin = model.inference.conjunction === "min" ? Math.min : (left, right) => left * right;
  const combine = model.inference.combine === "max" ? Math.max : (left, right) => left + right;
  const firing = model.rules.map(({ terms }) => terms.reduce((fired, term) => conjoin(fired, degrees[term]), 1));
  const scores = model.prior.map(() => 0);
  model.rules.forEach(({ votes }, rule) => {
    for (const [label, vote] of votes) scores[label] = combine(scores[label], vote * firing[rule]);
  });
  if (model.regression) return { firing, ...computePrediction(scores[0]) };
  const covered = model.baseline || scores.some((value) => value !== 0);
  const probabilities = covered ? computeProbabilities(scores) : model.prior;
  return { firing, covered, probabilities, choice: chooseLabel(probabilities) };
}

// Rendering.

const formatPhrase = (phrase, parts = {}) => model.phrases[`what_if.${phrase}`].replace(/\{(\w+)\}/g, (_, name) => parts[name]);
const localizeNumber = (text) => text.replace(/[,.]/g, (mark) => model.separators[",.".indexOf(mark)]);

function formatValue(value, { kind, unit, template, range }) {
  if (Number.isNaN(value)) return formatPhrase("blank");
  if (kind === "time") return new Date(Math.round(value * 3600) * 1000).toISOString().slice(11, 19).replace(/:00$/, "");
  if (kind === "date") return new Date(Math.round(value * MILLISECONDS_PER_DAY)).toISOString().slice(0, 19).replace("T", " ").replace(" 00:00:00", "");
  const size = Math.abs(unit === "%" ? 100 * value : value);
  const useGrouping = Math.max(size, ...range.map(Math.abs)) >= 10000;
  return (value < 0 ? "-" : "") + template.replace("#", localizeNumber(size.toLocaleString("en", { maximumSignificantDigits: 12, useGrouping })));
}

// Text goes in as text nodes only, so no name or label is ever read as markup.
function createElement(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  const insertBreaks = (text) => text.split(/(?<=\w[_/])/).flatMap((part, index) => (index ? [document.createElement("wbr"), part] : [part]));
  node.append(...children.flatMap((child) => (typeof child === "string" ? insertBreaks(child) : [child])));
  return node;
}

function formatPercent(share) {
  if (share > 0 && share < 0.0005) return localizeNumber("<0.1%");
  return localizeNumber(share < 1 && share >= 0.9995 ? ">99.9%" : `${(100 * share).toFixed(1)}%`);
}

function createBar(className, name, share, label) {
  const fill = createElement("i", "");
  Object.assign(fill.style, { width: `${100 * share}%`, background: colors[label] });
  const line = createElement("div", `bar ${className}`, createElement("span", "", name), createElement("u", "", fill), createElement("b", "", formatPercent(share)));
  Object.assign(line.dataset, { label, share });
  return line;
}

function argsortDescending(sizes) {
  return [...sizes.keys()].sort((left, right) => sizes[right] - sizes[left]);
}

function renderDecision({ probabilities, choice }) {
  const labels = argsortDescending(probabilities).filter((label, rank) => rank < MAX_CLASSES || label === choice);
  const parts = [createElement("h3", "", formatPhrase("decision")), createElement("p", "decision", model.classes[choice])];
  parts.push(...labels.map((label) => createBar("probability", model.classes[label], probabilities[label], label)));
  if (model.decision) parts.push(createElement("p", "note", formatPhrase(model.decision.form)));
  if (model.conformal) {
    const members = model.classes.filter((_, label) => label === choice || probabilities[label] >= model.conformal.floors[label]);
    parts.push(createElement("p", "note set", formatPhrase("set", { level: formatPercent(model.conformal.level), classes: members.join(", ") })));
  }
  return parts;
}

const formatRounded = (value, digits) => localizeNumber(value.toLocaleString("en", Math.abs(value) < 10 ** digits ? { maximumSignificantDigits: digits } : { maximumFractionDigits: 0 }));

function formatEffect(amount) {
  if (model.inference.link === "log") return `${amount < 0 ? "÷" : "×"}\u00a0${formatRounded(Math.exp(Math.abs(amount)), 3)}`;
  return (amount < 0 ? "\u2212" : "+") + formatRounded(Math.abs(amount), 3);
}

function renderPrediction({ prediction, ends }) {
  const { target, exposure, offset, intervals } = model.regression;
  const heading = createElement("p", "decision", formatRounded(prediction, 4));
  Object.assign(heading.dataset, { prediction, ends });
  const parts = [createElement("h3", "", formatPhrase(exposure ? "rate" : "prediction", { target, exposure })), heading];
  const [low, high] = ends.map((end) => formatRounded(end, 4));
  if (intervals) parts.push(createElement("p", "note set", formatPhrase("interval", { level: formatPercent(intervals.level), low, high })));
  if (offset) parts.push(createElement("p", "note", formatPhrase("offset", { offset })));
  if (exposureField) parts.push(renderExposureTotal(prediction));
  return parts;
}

function renderExposureTotal(rate) {
  const { exposure } = model.regression;
  const text = exposureField.value.trim().replace(model.separators[1], ".");
  if (!/^(\d+\.?\d*|\.\d+)$/.test(text)) return createElement("p", "warning", formatPhrase("bad_exposure", { exposure }));
  const total = rate * Number(text);
  const line = createElement("p", "exposure-total", formatPhrase("exposure_total", { exposure, amount: exposureField.value.trim(), total: formatRounded(total, 4) }));
  line.dataset.total = total;
  return line;
}

// A scorecard's parts.

const formatSigned = (value, text) => (value < 0 ? "\u2212" : value > 0 ? "+" : "") + text;
const formatPoints = (points) => formatSigned(points, formatRounded(Math.abs(points), 1 + Math.floor(Math.log10(Math.abs(points) || 1))));

function formatRawScore(raw, isEffect) {
  const { scale, sign, unit, unitFactor } = model.scorecard;
  if (scale === "odds" || scale === "factor") return (isEffect && raw ? "×\u00a0" : "") + formatRounded(Math.exp(sign * raw), 4);
  if (scale === "score") return formatSigned(raw, localizeNumber(Math.abs(raw).toFixed(3)));
  return formatSigned(isEffect ? raw : Math.min(raw, 0), unit.replace("#", formatRounded(Math.abs(raw * unitFactor), 4)));
}

function computeParts(firing) {
  const { parts, effects, starts, points } = model.scorecard;
  return parts.map(({ name, kind, rules }) => ({
    name,
    kind,
    scores: starts.map((_, output) => sum(rules.map((rule) => (effects[rule][0] === output ? effects[rule][1] * firing[rule] : 0)))),
    points: points && Math.floor(sum(rules.map((rule) => points.rules[rule] * firing[rule])) + points.rounding),
  }));
}

// With many classes, the table has the chosen class and the likeliest other one.
function renderParts({ firing, probabilities, choice }) {
  const { starts, header, points } = model.scorecard;
  const parts = computeParts(firing);
  const outputs = starts.length > 1 ? [choice, argsortDescending(probabilities).find((label) => label !== choice)] : [0];
  const createRow = (className, name, scores, pointsText) => {
    const cells = outputs.map((output) => formatRawScore(scores[output], className === "part"));
    const row = createElement("tr", className, createElement("th", "", name), ...[...cells, ...(points ? [pointsText] : [])].map((text) => createElement("td", "n", text)));
    row.dataset.scores = scores;
    return row;
  };
  const totals = starts.map((start, output) => start + sum(parts.map(({ scores }) => scores[output])));
  const headers = starts.length > 1 ? outputs.map((label) => model.classes[label]) : [header, ...(points ? [formatPhrase("points")] : [])];
  const rows = [
    createRow("start", formatPhrase("start"), starts, localizeNumber(String(points?.start))),
    ...parts.filter(({ kind, scores }) => kind !== "interaction" || outputs.some((output) => scores[output])).map((part) => createRow("part", part.name, part.scores, points && formatPoints(part.points))),
    createRow("total", formatPhrase("total"), totals, points && String(points.start + sum(parts.map((part) => part.points)))),
  ];
  const head = createElement("tr", "", createElement("th", ""), ...headers.map((text) => createElement("th", "n", text)));
  return [createElement("h3", "", formatPhrase("parts")), createElement("table", "parts small", createElement("thead", "", head), createElement("tbody", "", ...rows))];
}

const effectCards = [...document.querySelectorAll("[data-marker]")].map((card) => [card, JSON.parse(card.dataset.marker)]);

// Marks `value` on one main effect's chart, and the lines that hold for it. An unknown value has no mark.
function markCase(card, { column, conditions, positions, axis }, value) {
  const isMarked = value !== undefined && !isUnknown(value, model.columns[column]);
  const degrees = conditions.map((condition) => (isMarked ? computeDegree(condition, value) : 0));
  if (positions.length > conditions.length) degrees.push(isMarked ? Math.max(1 - sum(degrees), 0) : 0);
  for (const { rows } of card.querySelectorAll("tbody")) degrees.forEach((degree, index) => rows[index].classList.toggle("holds", degree > 1e-9));
  const marker = card.querySelector(".marker");
  marker.hidden = !degrees.some((degree) => degree > 0);
  let position = positions[argmax(degrees)];
  if (!axis) return Object.assign(marker.style, { top: `${100 * position}%`, left: 0, right: 0 });
  if (position === null) {
    const transform = axis.isLogarithmic ? Math.log : Number;
    const share = (transform(Math.min(Math.max(value, axis.low), axis.high)) - transform(axis.low)) / (transform(axis.high) - transform(axis.low));
    position = axis.ends[0] + share * (axis.ends[1] - axis.ends[0]);
  }
  marker.classList.add("vertical");
  Object.assign(marker.style, { left: `${100 * position}%`, top: `${100 * axis.top}%`, height: `${100 * axis.height}%` });
}

function listFiredRules(firing) {
  const strengths = firing.map((fired, index) => fired * sum(model.rules[index].votes.map(([, vote]) => Math.abs(vote))));
  return argsortDescending(strengths).filter((index) => strengths[index] > 0);
}

function renderEffects({ firing }) {
  const fired = listFiredRules(firing);
  if (!fired.length) return [createElement("p", "note", formatPhrase("numeric_baseline"))];
  return ["raising", "lowering"].flatMap((direction, label) => {
    const lines = renderRuleBars(fired.filter((index) => model.rules[index].label === label), firing, direction);
    return lines.length ? [createElement("h3", "", formatPhrase(direction)), ...lines] : [];
  });
}

function renderRuleBars(indices, firing, className) {
  const lines = indices.slice(0, MAX_RULES).map((index) => {
    const { premise, label, weight } = model.rules[index];
    const outcome = model.regression ? formatEffect(weight * firing[index]) : model.classes[label];
    return createBar(`fired ${className}`, `${index + 1}. ${premise} → ${outcome}`, firing[index], label);
  });
  return indices.length > MAX_RULES ? [...lines, createElement("p", "note", formatPhrase("weaker", { count: indices.length - MAX_RULES }))] : lines;
}

function renderReasons({ firing, covered, choice }) {
  if (!covered) return [createElement("p", "note uncovered", formatPhrase("uncovered"))];
  const fired = listFiredRules(firing);
  if (!fired.length) return [createElement("p", "note", formatPhrase("baseline"))];
  const outcome = model.classes[choice];
  const supporting = renderRuleBars(fired.filter((index) => model.rules[index].label === choice), firing, "for");
  const opposing = renderRuleBars(fired.filter((index) => model.rules[index].label !== choice), firing, "against");
  return [
    supporting.length ? createElement("h3", "", formatPhrase("for", { outcome })) : createElement("p", "note", formatPhrase("none_for", { outcome })),
    ...supporting,
    ...(opposing.length ? [createElement("h3", "", formatPhrase("against")), ...opposing] : []),
  ];
}

function updateResult() {
  const values = fields.map((field, index) => parseValue(field.value, model.columns[index]));
  const createWarning = (phrase, index) => createElement("p", "warning", formatPhrase(phrase, { column: fields[index].closest("label").firstChild.textContent }));
  model.columns.forEach((column, index) => {
    const hasEcho = column.kind !== "category" && values[index] !== undefined;
    const echo = hasEcho ? formatValue(values[index], column) : "";
    fields[index].nextElementSibling.textContent = echo && echo !== fields[index].value ? formatPhrase("read", { value: echo }) : "";
  });
  for (const [card, data] of effectCards) if (data) markCase(card, data, values[data.column]);
  if (values.includes(undefined)) return result.replaceChildren(createWarning("unreadable", values.indexOf(undefined)));
  const warnings = model.columns.flatMap(({ range: [low, high], codes }, index) => {
    if (isUnknown(values[index], model.columns[index])) return [Object.assign(createWarning("unknown", index), { className: "warning uncovered" })];
    const isOutside = low !== null && (values[index] < low || values[index] > high) && !codes.includes(values[index]);
    return isOutside ? [createWarning("outside", index)] : [];
  });
  const scored = scoreValues(values);
  const [renderResult, renderRules] = model.regression ? [renderPrediction, renderEffects] : [renderDecision, renderReasons];
  result.replaceChildren(...renderResult(scored), ...warnings, ...(model.scorecard ? renderParts : renderRules)(scored));
}

document.getElementById("case").addEventListener("input", updateResult);
exposureField?.addEventListener("input", updateResult);
addEventListener("pageshow", updateResult); // On Back, a browser may refill the fields after this script has run.
updateResult();
