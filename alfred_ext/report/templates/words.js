const INITIAL_EXAMPLE_COUNT = 7;

function renderThumbnail(objectIndex) {
  const sprite = createElement("div", "thumbnail"), name = data.objectNames[objectIndex];
  const [column, row] = [objectIndex % data.spriteColumns, Math.floor(objectIndex / data.spriteColumns)];
  sprite.style.backgroundPosition = `${-column * data.spriteSize}px ${-row * data.spriteSize}px`;
  // "FloorPlan8/ButterKnife" becomes "Butter Knife", which fits the caption.
  const shortName = name.split("/").at(-1).replace(/([a-z])([A-Z])/g, "$1 $2");
  return Object.assign(createElement("figure", "", sprite, createElement("figcaption", "", shortName)), { title: name });
}

document.querySelectorAll(".examples").forEach((list, listIndex) => {
  const objectIndices = data.examples[listIndex], hiddenIndices = objectIndices.slice(INITIAL_EXAMPLE_COUNT);
  list.append(...objectIndices.slice(0, INITIAL_EXAMPLE_COUNT).map(renderThumbnail));
  if (!hiddenIndices.length) return;
  const button = list.appendChild(createElement("button", "", `+${hiddenIndices.length.toLocaleString("en")}`));
  button.addEventListener("click", () => {
    const thumbnails = hiddenIndices.map(renderThumbnail);
    button.replaceWith(...thumbnails);
    thumbnails[0].tabIndex = -1;
    thumbnails[0].focus();
  });
});

getElement("search").addEventListener("input", ({ target }) => {
  const terms = target.value.toLowerCase().match(/[^\s,;]+/g);
  for (const element of document.querySelectorAll("[data-word]")) {
    element.hidden = Boolean(terms) && !terms.some((term) => element.dataset.word.includes(term));
  }
  const visibleCount = document.querySelectorAll(".word:not([hidden])").length;
  getElement("match-count").textContent = terms ? `${visibleCount} of ${document.querySelectorAll(".word").length} words` : "";
});
