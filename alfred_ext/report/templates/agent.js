// Returns a row for the tokens outside any phrase (index -1), then a row per phrase. Weights are in thousandths.
function createAttentionRows(outcome) {
  return ["(goal and other words)", ...outcome.phrases].map((text, rowIndex) => createStepRow(text, outcome.attention, (weights, step) => {
    const percent = sum(weights.filter((_, token) => outcome.tokenPhraseIndices[token] === rowIndex - 1)) / 10;
    return renderPercentage(outcome.currentPhraseIndices[step] === rowIndex - 1 ? "attention current" : "attention", percent);
  }));
}

function renderTokenAttention(outcome, timeline) {
  const slider = Object.assign(createElement("input", ""), { type: "range", min: 1, max: outcome.actions.length, value: (outcome.selectedStep ?? 0) + 1 });
  const caption = createElement("span", "note"), tokens = createElement("p", "tokens");
  const showStep = () => {
    const step = slider.value - 1, weights = outcome.attention[step], maxWeight = Math.max(...weights, 1);
    outcome.selectedStep = step; // Outlives the slider, which a resize replaces.
    const [expected, predicted] = [outcome.expertActions[step], outcome.actions[step]].map(formatActionId);
    caption.textContent = `Action ${step + 1}: the expert's ${expected}, the agent's ${predicted}.`;
    tokens.replaceChildren(...outcome.tokens.flatMap((text, index) => {
      const token = createElement("span", "", text);
      token.style.setProperty("--percent", `${100 * weights[index] / maxWeight}%`);
      token.title = `${weights[index] / 10}%`;
      return [token, " "];
    }));
    timeline.querySelectorAll(".expert").forEach((cell, index) => cell.classList.toggle("selected", index === step));
  };
  slider.addEventListener("input", showStep);
  showStep();
  return [createElement("label", "step-slider", "Attention to each word", slider, caption), tokens];
}

function renderPredictions(episode, outcome, run, width, isDetail) {
  const actionCount = outcome.actions.length, showsAttention = isDetail && outcome.attention;
  const errorRow = createActionRow("agent", outcome.actions);
  errorRow.items = errorRow.items.filter(({ start }) => outcome.actions[start] !== outcome.expertActions[start]);
  const hasError = ([, start, end]) => errorRow.items.some((item) => start <= item.start && item.start < end);
  const rows = [
    createGoldRow(episode.gold, (box, step) => box.classList.toggle("mismatch", hasError(episode.gold[step]))),
    createActionRow("expert", outcome.expertActions, episode.objects, (cell) => cell.classList.add("expert")),
    errorRow,
    ...(showsAttention ? [...createMonitorRows(outcome, actionCount), ...createAttentionRows(outcome)] : []),
  ];
  const timeline = renderTimeline(rows, actionCount, width, { boundaries: getSubgoalStarts(episode), labelWidth: showsAttention ? 260 : 60 });
  const correctSubgoalCount = episode.gold.filter((subgoal) => !hasError(subgoal)).length;
  const hint = showsAttention ? "A phrase's row shows the attention on it. The orange line is the phrase that the agent was following."
    : outcome.attention ? "Open the episode for its attention and monitors."
      : isDetail && run.hasAttention ? `For its attention and monitors, write the page with --episode ${episode.key}` : "";
  return [createElement("div", showsAttention ? "detailed" : "",
    renderResult(run, `${correctSubgoalCount} of ${episode.gold.length} subgoals and ${actionCount - errorRow.items.length} of ${actionCount} actions right.`),
    hint && createElement("p", "note", hint), timeline, ...(showsAttention ? renderTokenAttention(outcome, timeline) : []))];
}

showLegend(createElement("span", "span gold mismatch", "subgoal with a wrong action"));
initializeRunList(renderPredictions);
