const MAX_PREVIEW_ACTIONS = 120;
const FLOOR_PLAN_WIDTH = 314;
const MIN_TIMELINE_WIDTH = 520;

function renderFloorPlan({ scene, agent, expert, milestone, finalYaw }, run, hasStepper) {
  const figure = getElement("floor-plan").content.firstElementChild.cloneNode(true);
  const setAttributes = (selector, attributes) =>
    Object.entries(attributes).forEach(([name, value]) => figure.querySelector(selector).setAttribute(name, value));
  setAttributes("image", { href: run.floorPlans[scene] });
  setAttributes(".expert", { points: expert.join(" ") });
  setAttributes(".agent", { points: agent.join(" ") });
  setAttributes(".start", { cx: agent[0], cy: agent[1] });
  setAttributes(".milestone", milestone.length ? { cx: milestone[0], cy: milestone[1] } : { r: 0 });
  setAttributes(".end", { transform: `translate(${agent.slice(-2).join(" ")}) rotate(${finalYaw})` });
  const milestoneNote = milestone.length ? " The ring is where the expert passed the missed milestone." : "";
  const arrowNote = hasStepper ? "and the red arrow its pose before the action" : "up to the red arrow";
  figure.querySelector("figcaption").append(`Blue is the agent's path, ${arrowNote}. Grey is the expert's.${milestoneNote}`);
  return figure;
}

// Returns the pixel position and the yaw before action `step`.
function getPoseBefore({ agent, initialYaw, moveSteps, yaws }, step) {
  const pointIndex = moveSteps.filter((moveStep) => moveStep < step).length;
  const yaw = Object.entries(yaws).findLast(([turnStep]) => turnStep < step)?.[1] ?? initialYaw;
  return { position: agent.slice(2 * pointIndex, 2 * pointIndex + 2), yaw };
}

// The action that caused the failure, or else the first one that failed, or else the last one.
const findFaultyStep = (outcome) => outcome.mistakeIndex ?? Number(Object.keys(outcome.errors)[0] ?? outcome.actions.length - 1);

// Returns the stepper's elements. It also moves the arrow in `floorPlan`, and marks the action in `timeline`.
function renderStepper(outcome, floorPlan, timeline) {
  const slider = Object.assign(createElement("input", ""), { type: "range", min: 1, max: outcome.actions.length });
  const caption = createElement("span", "note step-caption"), view = createElement("img", "view");
  const cells = [...timeline.querySelectorAll(".action")];
  const showStep = (step) => {
    outcome.selectedStep = step; // Outlives the slider, which a resize replaces.
    slider.value = step + 1;
    const phraseIndex = outcome.phraseSpans.find(([, start, end]) => start <= step && step < end)?.[0];
    const action = `${formatActionId(outcome.actions[step])} ${outcome.objects[step] ?? ""}`.trim();
    caption.textContent = [`Action ${step + 1} of ${outcome.actions.length}: ${action}.`,
      step in outcome.errors && `It failed: ${outcome.errors[step]}`,
      phraseIndex !== undefined && `Phrase: ${outcome.phrases[phraseIndex]}`].filter(Boolean).join(" ");
    cells.forEach((cell, index) => cell.classList.toggle("selected", index === step));
    const image = outcome.views?.images[outcome.views.indices[step]];
    if (image) Object.assign(view, { src: `data:image/jpeg;base64,${image}`, alt: `The agent's view before action ${step + 1}` });
    if (!floorPlan) return;
    const { position, yaw } = getPoseBefore(outcome.paths, step);
    floorPlan.querySelector(".end").setAttribute("transform", `translate(${position.join(" ")}) rotate(${yaw})`);
  };
  slider.addEventListener("input", () => showStep(slider.value - 1));
  cells.forEach((cell, step) => cell.addEventListener("click", () => showStep(step)));
  const faultButton = createElement("button", "", `Go to where it went wrong: action ${findFaultyStep(outcome) + 1}`);
  faultButton.addEventListener("click", () => showStep(findFaultyStep(outcome)));
  showStep(outcome.selectedStep ?? (outcome.success ? 0 : findFaultyStep(outcome)));
  return createElement("div", "stepper",
    createElement("div", "step-images",
      outcome.views ? createElement("figure", "", view, createElement("figcaption", "note", "The agent's view before the action, with the outline of its mask.")) : "",
      floorPlan),
    createElement("div", "step-slider", createElement("label", "step-slider", "Action", slider), outcome.success ? "" : faultButton),
    caption);
}

function renderRolloutResult(outcome, run) {
  const { success, cause, missedMilestone, mistakeIndex, conditions } = outcome;
  const sentences = [
    missedMilestone && `The next milestone was ${formatAction(missedMilestone[0])} ${missedMilestone[1]}`.trim() + ".",
    cause && run.causes[cause],
    mistakeIndex !== null && `That was action ${mistakeIndex + 1}, ${formatActionId(outcome.actions[mistakeIndex])} ${outcome.objects[mistakeIndex]}.`,
    outcome.termination,
    conditions && `Conditions met: ${conditions.join(" of ")}.`,
  ];
  const status = success ? "Success." : `Failure${cause ? `: ${cause.replaceAll("_", " ")}` : ""}.`;
  return renderResult(run, createElement("b", success ? "success" : "failure", status), " ", sentences.filter(Boolean).join(" "));
}

function renderActionErrors(outcome) {
  const actionNumbersByMessage = new Map();
  for (const [step, error] of Object.entries(outcome.errors)) {
    const message = `${formatActionId(outcome.actions[step])}: ${error}`;
    actionNumbersByMessage.set(message, [...actionNumbersByMessage.get(message) ?? [], Number(step) + 1]);
  }
  return [...actionNumbersByMessage].map(([message, numbers]) => createElement("p", "reason", `Action ${numbers.join(", ")} failed. ${message}`));
}

function renderRollout(episode, outcome, run, width, isDetail) {
  const actionCount = Math.min(outcome.actions.length, isDetail ? Infinity : MAX_PREVIEW_ACTIONS);
  const phraseItems = outcome.phraseSpans.filter(([, start]) => start < actionCount)
    .map(([phraseIndex, start, end]) => createTextItem(outcome.phrases[phraseIndex], start, Math.min(end, actionCount)));
  const agentRows = [
    ...(phraseItems.length ? [{ label: "phrase", items: phraseItems }] : []),
    createActionRow("agent", outcome.actions.slice(0, actionCount), outcome.objects, (cell, step) => {
      cell.classList.toggle("failed-action", step in outcome.errors);
      cell.classList.toggle("mistake", step === outcome.mistakeIndex);
      cell.title = `action ${step + 1}: ${cell.title}`;
    }),
    ...createMonitorRows(outcome, actionCount),
  ];
  const expertRows = [createActionRow("expert", episode.actions, episode.objects), createGoldRow(episode.gold)];
  const hasStepper = isDetail && actionCount > 0;
  const timelineWidth = outcome.paths && !hasStepper && width > FLOOR_PLAN_WIDTH + MIN_TIMELINE_WIDTH ? width - FLOOR_PLAN_WIDTH : width;
  const renderRows = (rows, count, breaks) => renderTimeline(rows, count, timelineWidth, { labelWidth: 116, breaks });
  const hiddenCount = outcome.actions.length - actionCount;
  const timeline = actionCount ? renderRows(agentRows, actionCount, phraseItems.map((item) => item.start)) : "";
  const floorPlan = outcome.paths ? renderFloorPlan(outcome.paths, run, hasStepper) : "";
  return [
    createElement("div", "", renderRolloutResult(outcome, run),
      hasStepper ? renderStepper(outcome, floorPlan, timeline) : "", timeline,
      hiddenCount ? createElement("p", "note", `Open the episode for ${hiddenCount} more actions.`) : "",
      outcome.views && !isDetail ? createElement("p", "note", "Open the episode for the agent's views.") : "",
      ...renderActionErrors(outcome),
      isDetail ? renderRows(expertRows, episode.actions.length, getSubgoalStarts(episode)) : ""),
    hasStepper ? "" : floorPlan,
  ];
}

const failedActionSample = renderAction("MoveAhead_25");
failedActionSample.classList.add("failed-action");
showLegend(createElement("span", "", failedActionSample, "failed"));
initializeRunList(renderRollout);
