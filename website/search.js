// Quarto's search looks for the query as one fuzzy string. This looks for whole words, and puts the manual first.

const LITTLE_WORDS = new Set("a an and are can do does for how i in is it my of on the to what with".split(" "));
// A user's word, and the manual's for the same thing.
const SYNONYMS = new Map(Object.entries({ concept: "label", mislabeled: "wrong", mislabelled: "wrong", rerun: "run" }));
// The first pattern that fits a page's address gives its weight.
const WEIGHTS = [
  [/^(CHANGELOG|docs\/contributing|docs\/speed)/, 2],
  [/^(docs|nbs\/anchor)/, 8],
  [/^nbs\/lib/, 1],
  [/./, 4],
];

// "cleaning", "cleans" and "cleaned" are one word, and so are "study" and "studies".
const stem = (word) => word.replace(/(?<=...)(ies|ied|ing|ed|es|e|y|(?<!s)s)$/, "").replace(/(?<=..)(.)\1$/, "$1");
const words = (text) => text.toLowerCase().replace(/\bdata ?sets?\b/g, "data").match(/[\p{L}\p{N}]+/gu) ?? [];
const stems = (text) => words(text).map((word) => stem(SYNONYMS.get(word) ?? word));

async function readSections() {
  const sections = await (await fetch(new URL("../search.json", import.meta.url))).json();
  return sections.map((section) => ({
    section,
    title: stems(`${section.title} ${section.href.match(/([^/]*)\.html/)[1]}`), // with the name of its file
    heading: stems(section.section),
    body: stems(section.text),
    weight: WEIGHTS.find(([pattern]) => pattern.test(section.href))[1],
  }));
}

/** How much each section is about one word, as in BM25: repeats count for less and less, and so does a long text. */
function relevance(word, sections) {
  const isKnown = sections.some(({ title, heading, body }) => [title, heading, body].some((each) => each.includes(word)));
  const fits = isKnown ? (each) => each === word : (each) => each.startsWith(word); // it may be half typed
  const scores = sections.map(({ title, heading, body }) => {
    const count = body.filter(fits).length;
    return count / (count + 0.6 + body.length / 400) + title.some(fits) + 0.7 * heading.some(fits);
  });
  const rarity = Math.log(1 + sections.length / (1 + scores.filter(Boolean).length));
  return scores.map((score) => score * rarity);
}

/** The text around the first match, with the matches marked. Quarto has escaped it already. */
function excerpt(text, wanted) {
  const pieces = text.split(/\s+/);
  const fits = (piece) => stems(piece).some((word) => wanted.includes(word));
  const start = Math.max(0, pieces.findIndex(fits) - 5);
  const marked = pieces.slice(start, start + 30).map((piece) => (fits(piece) ? `<mark class="search-match">${piece}</mark>` : piece));
  return (start ? "… " : "") + marked.join(" ");
}

function search(query, sections, { limit }) {
  const telling = words(query).filter((word) => !LITTLE_WORDS.has(word));
  const wanted = [...new Set(telling.flatMap(stems))];
  const byWord = wanted.map((word) => relevance(word, sections));
  const ranked = sections.map(({ section, weight }, index) => {
    const scores = byWord.map((each) => each[index]).filter(Boolean);
    const coverage = scores.length / wanted.length;
    const isThatName = section.href.includes("#uws_crop.") && section.section === query && /[_.]/.test(query);
    return { section, score: (isThatName ? 100 : weight) * coverage * scores.reduce((sum, each) => sum + each, 0) };
  });
  const results = ranked
    .filter(({ score }) => score > 0)
    .sort((one, other) => other.score - one.score)
    .slice(0, limit)
    .map(({ section }) => ({ ...section, text: excerpt(section.text, wanted) }));
  // A page is listed whole as well as by section, and Quarto would put it above a section that is the better link.
  const isOutdone = (page, place) =>
    results.some(({ href, text }, other) => href.startsWith(`${page.href}#`) && (other < place || text === page.text));
  return results.filter((result, place) => !isOutdone(result, place));
}

// These replace two functions of quarto-search.js, and keep its search box.
let sections;
window.readSearchData = () => (sections ??= readSections());
window.fuseSearch = search;
