// Shared by the agent and rollout reports. An episode has one outcome per run: one, or two in a comparison.
function renderPercentage(className, percent) {
  const box = createElement("div", className);
  box.style.setProperty("--percent", `${Math.max(Math.min(percent, 100), 0)}%`);
  box.title = `${percent}%`;
  return box;
}

function createStepRow(label, values, renderValue) {
  const items = values.map((value, step) => ({ start: step, end: step + 1, minWidth: 0, render: () => renderValue(value, step) }));
  return { label, items };
}

const createMonitorRows = (outcome, actionCount) => Object.entries(outcome.monitors).map(([name, values]) =>
  createStepRow(`${name} monitor`, values.slice(0, actionCount), (value) => renderPercentage("monitor", value)));

const renderResult = (run, ...children) =>
  createElement("p", "result", ...children, " ", createElement("span", "note", run.caveats.join("; ")));

function renderInstruction(episode) {
  return createElement("ol", "instruction", ...episode.steps.map((step, index) =>
    createElement("li", "", index === episode.subgoalIndex ? createElement("b", "", step) : step)));
}

// `renderOutcome(episode, outcome, run, width, isDetail)` returns the children of one run's section of a card.
function initializeRunList(renderOutcome) {
  const getScoreDifference = ({ outcomes }) => outcomes[0].score - (outcomes[1]?.score ?? 0);
  const countActions = ({ outcomes }) => outcomes[0].actions.length;
  const createSolvedFilter = (...expected) => ({ outcomes }) =>
    outcomes.every(({ score }, index) => score !== null && (score === 100) === expected[index]);
  const filters = {
    "": () => true,
    success: ({ outcomes }) => outcomes[0].score === 100,
    failure: ({ outcomes }) => outcomes[0].score !== null && outcomes[0].score < 100,
    views: ({ outcomes }) => Boolean(outcomes[0].views),
    attention: ({ outcomes }) => Boolean(outcomes[0].attention),
    better: (episode) => getScoreDifference(episode) > 0,
    worse: (episode) => getScoreDifference(episode) < 0,
    equal: (episode) => getScoreDifference(episode) === 0,
    "only-a": createSolvedFilter(true, false),
    "only-b": createSolvedFilter(false, true),
    both: createSolvedFilter(true, true),
    neither: createSolvedFilter(false, false),
  };
  const outcomeSelect = getElement("outcome");
  initializeEpisodeList({
    renderBody: (episode, width, isDetail) => createElement("div", "", renderInstruction(episode), ...episode.outcomes.map((outcome, index) => {
      const section = createElement("section", "outcome", ...renderOutcome(episode, outcome, data.runs[index], width, isDetail));
      if (data.runs.length > 1) section.querySelector("p").prepend(createElement("b", "step", "AB"[index]), " ");
      return section;
    })),
    matchesFilter: (episode) => filters[outcomeSelect.value]?.(episode) ?? episode.outcomes[0].cause === outcomeSelect.value,
    sortKeys: {
      worst: getScoreDifference,
      best: (episode) => -getScoreDifference(episode),
      shortest: countActions,
      longest: (episode) => -countActions(episode),
    },
  });
}
