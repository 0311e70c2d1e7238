// A searchable, sortable, paginated episode list. Its state is in the URL fragment, so that links and Back work.
const PAGE_SIZE = 20;
const PRINT_WIDTH = 680;
const UNSPACED_SCRIPT = /[\p{Script=Han}\p{Script=Hiragana}\p{Script=Katakana}\p{Script=Thai}]/u;
const STOP_WORDS = new Set(["a", "an", "and", "in", "of", "the", "with"]);
const INFLECTION_RULES = [
  [/$/, "s"], [/(?<=[osxz]|[cs]h)$/, "es"], [/y$/, "ies"], [/fe?$/, "ves"],
  [/(?<=..)s$/, ""], [/(?<=.(?:[osxz]|[cs]h))es$/, ""], [/ies$/, "y"], [/ves$/, "f"], [/ves$/, "fe"],
];

// Returns `text` and its candidate singular and plural forms.
const listInflections = (text) => [...new Set([text, ...INFLECTION_RULES.map(([suffix, replacement]) => text.replace(suffix, replacement))])];
const tokenize = (text) => text.toLowerCase().match(/[\p{L}\p{M}\p{N}]+/gu) ?? [];

function buildSearchText(episode) {
  const classNames = Object.values(episode.objects);
  const splitNames = classNames.map((name) => name.replace(/(?<=[a-z])(?=[A-Z])/g, " "));
  return ` ${tokenize([episode.goal, ...episode.steps, ...classNames, ...splitNames].join(" ")).join(" ")} `;
}

// Returns one predicate on episodes per term of `query`. Stop words are ignored unless there is no other term.
function parseQuery(query) {
  const terms = query.toLowerCase().match(/[\p{L}\p{M}\p{N}][\p{L}\p{M}\p{N}_/-]*\*?/gu) ?? [];
  const contentTerms = terms.filter((term) => !STOP_WORDS.has(term));
  return (contentTerms.length ? contentTerms : terms).map((term) => {
    const text = tokenize(term).join(" ");
    const patterns = UNSPACED_SCRIPT.test(term) ? [text]
      : term.endsWith("*") ? [` ${text}`] : listInflections(text).map((form) => ` ${form} `);
    const idFragment = /[_/]|\d{3}/.test(term) && term.replace("*", "");
    return (episode) => patterns.some((pattern) => (episode.searchText ??= buildSearchText(episode)).includes(pattern))
      || (idFragment && episode.key.toLowerCase().includes(idFragment));
  });
}

// `renderBody(episode, width, isDetail)` returns a card's body. `updateControls` runs before the controls are read.
function initializeEpisodeList({ renderBody, matchesFilter, sortKeys, updateControls = () => {} }) {
  const list = getElement("episodes");
  const controls = [...document.querySelectorAll("#controls input, #controls select")];
  let matches = [], detailKey = null, renderedWidth = null, lastClickedLink = null;
  let savedList = null; // The detached cards and the position of the list, while an episode is open.

  const getCardWidth = () => list.clientWidth - 32;

  function buildFragment(extraParameters = {}) {
    const parameters = new URLSearchParams();
    for (const control of controls) {
      const isSet = control.type === "checkbox" ? control.checked : control.selectedIndex ?? control.value;
      if (isSet) parameters.set(control.id, control.value);
    }
    for (const [name, value] of Object.entries(extraParameters)) parameters.set(name, value);
    return `#${parameters}`;
  }

  // Renders cards until the list has `totalCount`, and updates the "Show more" button.
  function appendCards(totalCount) {
    for (const episode of matches.slice(list.children.length, totalCount)) {
      const link = createElement("a", "", episode.goal || episode.key);
      link.href = buildFragment({ episode: episode.key });
      const heading = createElement("h3", "", link, " ", createElement("span", "note", episode.key));
      list.append(createElement("article", "card", heading, renderBody(episode, renderedWidth, detailKey !== null)));
    }
    getElement("show-more").hidden = list.children.length === matches.length;
  }

  function resizeCards(width) {
    if (width === renderedWidth) return;
    renderedWidth = width;
    const focusedInputIndex = [...list.querySelectorAll("input")].indexOf(document.activeElement);
    [...list.children].forEach((card, index) =>
      card.lastChild.replaceWith(renderBody(matches[index], width, detailKey !== null)));
    list.querySelectorAll("input")[focusedInputIndex]?.focus({ preventScroll: true });
  }

  function findMatches() {
    const predicates = parseQuery(getElement("search").value), split = getElement("split").value;
    const getSortKey = sortKeys[getElement("order").value] ?? (() => 0);
    return data.episodes
      .filter((episode) => (!split || episode.split === split) && matchesFilter(episode) && predicates.every((test) => test(episode)))
      .map((episode) => [getSortKey(episode), episode])
      .sort((first, second) => first[0] - second[0])
      .map(([, episode]) => episode);
  }

  function renderList(cardCount) {
    updateControls();
    const isDetail = detailKey !== null;
    matches = isDetail ? data.episodes.filter((episode) => episode.key === detailKey) : findMatches();
    getElement("summary").hidden = getElement("list-header").hidden = isDetail;
    getElement("detail-header").hidden = !isDetail;
    getElement("not-found").hidden = !isDetail || matches.length > 0;
    getElement("list-link").href = savedList?.fragment ?? buildFragment();
    getElement("match-count").textContent = `${matches.length} of ${data.episodes.length} episodes`;
    list.replaceChildren();
    renderedWidth = getCardWidth();
    appendCards(cardCount);
  }

  // Reattaches the saved cards, which is much faster than rendering them again.
  function restoreList({ cards, width, scrollPosition, link }) {
    renderList(0);
    list.append(...cards);
    appendCards(0);
    renderedWidth = width;
    resizeCards(getCardWidth());
    scrollTo(0, scrollPosition);
    link?.focus();
  }

  function applyFragment(event) {
    const parameters = new URLSearchParams(location.hash.slice(1)), previousKey = detailKey;
    for (const control of controls) {
      if (control.type === "checkbox") control.checked = parameters.has(control.id);
      else control.value = parameters.get(control.id) ?? "";
      if (control.selectedIndex === -1) control.selectedIndex = 0;
    }
    detailKey = parameters.get("episode");
    if (previousKey === null) {
      savedList = event && detailKey !== null ? {
        fragment: new URL(event.oldURL).hash || "#",
        cards: [...list.children],
        width: renderedWidth,
        scrollPosition: scrollY,
        link: lastClickedLink,
      } : null;
    } else if (detailKey === null && savedList?.fragment === (location.hash || "#")) {
      restoreList(savedList);
      return;
    }
    renderList(Math.max(Number(parameters.get("shown")) || 0, PAGE_SIZE));
    if (detailKey !== null) {
      getElement("list-link").focus();
    } else if (previousKey !== null) {
      const index = matches.findIndex((episode) => episode.key === previousKey);
      (list.children[index]?.querySelector("a") ?? getElement("list-heading")).focus();
    }
  }

  getElement("controls").addEventListener("input", () => {
    renderList(PAGE_SIZE);
    history.replaceState(null, "", buildFragment());
  });
  getElement("show-more").addEventListener("click", () => {
    const firstNewIndex = list.children.length;
    appendCards(firstNewIndex + PAGE_SIZE);
    list.children[firstNewIndex].querySelector("a").focus();
    history.replaceState(null, "", buildFragment({ shown: list.children.length }));
  });
  document.addEventListener("click", ({ target }) => {
    const link = target.closest("a");
    if (link && detailKey === null) lastClickedLink = link;
    if (link?.matches(".filter-link")) {
      getElement("list-heading").focus();
      getElement("list-heading").scrollIntoView();
    }
  });
  addEventListener("hashchange", applyFragment);
  addEventListener("resize", () => resizeCards(getCardWidth()));
  addEventListener("beforeprint", () => resizeCards(PRINT_WIDTH));
  addEventListener("afterprint", () => resizeCards(getCardWidth()));
  applyFragment();
}
