const LOW_CONFIDENCE_THRESHOLD = 0.7;

for (const episode of data.episodes) {
  episode.alignments = episode.alignments.map((rows) => rows.map(([phraseId, step, start, end, confidence]) =>
    ({ text: data.phrases[phraseId], step, start, end, confidence })));
}

const setSelect = getElement("set");
const getSelectedAlignment = (episode) => episode.alignments[setSelect.selectedIndex];
const getFit = (episode) => episode.fits[setSelect.selectedIndex];

function getMinConfidence(episode) {
  const confidences = getSelectedAlignment(episode).map((subtask) => subtask.confidence).filter((value) => value !== null);
  return confidences.length ? Math.min(...confidences) : null;
}

// Returns, per step, how its span differs from the gold subgoal, or "" if they are equal.
function describeMismatches(episode, subtasks) {
  const describeOffset = (verb, offset) =>
    offset && `${verb} ${Math.abs(offset)} action${Math.abs(offset) > 1 ? "s" : ""} ${offset > 0 ? "late" : "early"}`;
  return episode.gold.map(([, goldStart, goldEnd], step) => {
    const stepSubtasks = subtasks.filter((subtask) => subtask.step === step);
    const start = stepSubtasks[0]?.start, end = stepSubtasks.at(-1)?.end;
    if (!stepSubtasks.length || (start === end && goldStart < goldEnd)) return "has no action";
    return [describeOffset("starts", start - goldStart), describeOffset("ends", end - goldEnd)].filter(Boolean).join(" and ");
  });
}

function createSubtaskRow(episode, subtasks, label) {
  const mismatches = describeMismatches(episode, subtasks);
  const items = subtasks.map(({ text, step, start, end, confidence }) => createTextItem(text, start, end, (box) => {
    box.prepend(createElement("b", "step", step + 1), " ");
    box.classList.toggle("empty", start === end);
    box.classList.toggle("mismatch", Boolean(mismatches[step]));
    if (confidence !== null) {
      box.classList.toggle("low-confidence", confidence < LOW_CONFIDENCE_THRESHOLD);
      box.append(" ", createElement("small", "", `${Math.round(100 * confidence)}%`));
    }
  }));
  return { label, items };
}

function renderAlignments(episode, width) {
  const rows = [
    ...episode.alignments.map((subtasks, index) => createSubtaskRow(episode, subtasks, data.setNames[index])),
    createActionRow("actions", episode.actions, episode.objects),
    ...(episode.gold.length ? [createGoldRow(episode.gold)] : []),
  ];
  const mismatches = describeMismatches(episode, getSelectedAlignment(episode))
    .flatMap((description, step) => (description ? [`step ${step + 1} ${description}`] : []));
  const labelWidth = CHARACTER_WIDTH * Math.max(...rows.map((row) => row.label.length)) + 12;
  return createElement("div", "",
    getFit(episode) === null ? "" : createElement("p", "note fit", `Fit ${getFit(episode).toFixed(2)}`),
    mismatches.length ? createElement("p", "reason", `In ${setSelect.value}, ${mismatches.join("; ")}.`) : "",
    renderTimeline(rows, episode.actions.length, width, { boundaries: getSubgoalStarts(episode), labelWidth }));
}

function disableUnsupportedSortOptions() {
  const hasConfidence = data.episodes.some((episode) => getMinConfidence(episode) !== null), orderSelect = getElement("order");
  for (const option of orderSelect.querySelectorAll(".by-confidence")) option.disabled = !hasConfidence;
  if (getElement("by-fit")) getElement("by-fit").disabled = data.episodes.every((episode) => getFit(episode) === null);
  if (orderSelect.selectedOptions[0].disabled) orderSelect.selectedIndex = 0;
  getElement("confidence-note").textContent = hasConfidence ? "" : `${setSelect.value} gives no confidence to sort by.`;
}

showLegend(
  createElement("span", "span low-confidence", `confidence under ${100 * LOW_CONFIDENCE_THRESHOLD}%`),
  createElement("span", "span mismatch", "step misses its subgoal"),
  createElement("span", "span empty", "has no action"),
);
initializeEpisodeList({
  renderBody: renderAlignments,
  updateControls: disableUnsupportedSortOptions,
  matchesFilter: (episode) => !getElement("misses").checked || describeMismatches(episode, getSelectedAlignment(episode)).some(Boolean),
  sortKeys: {
    fit: (episode) => getFit(episode) ?? Number.MAX_VALUE,
    least: (episode) => getMinConfidence(episode) ?? 1,
    most: (episode) => -(getMinConfidence(episode) ?? 0),
    shortest: (episode) => episode.actions.length,
    longest: (episode) => -episode.actions.length,
  },
});
