// Lays out rows of boxes over an action sequence, wrapped into lines.
// A row is {label, items}. An item is {start, end, minWidth, render(isContinuation)}; start === end spans no action.
const ACTION_WIDTH = 16;
const CHARACTER_WIDTH = 6.8;
const ACTION_STYLES = {
  MoveAhead_25: ["↑", "#6f819a"], RotateLeft_90: ["↰", "#2f6fc0"], RotateRight_90: ["↱", "#12838b"],
  LookUp_15: ["∧", "#8670cc"], LookDown_15: ["∨", "#5d4aa3"], "<<stop>>": ["■", "#1d2430"],
  PickupObject: ["Pickup", "#bd5f04"], PutObject: ["Put", "#2a843f"], OpenObject: ["Open", "#c0428a"],
  CloseObject: ["Close", "#86305f"], ToggleObjectOn: ["On", "#917300"], ToggleObjectOff: ["Off", "#6f5a10"],
  SliceObject: ["Slice", "#c93a3a"],
};

const sum = (values) => values.reduce((total, value) => total + value, 0);
const formatAction = (name) => name.replace(/_\d+$|Object|Location|<<|>>/g, "");
const formatActionId = (id) => formatAction(data.actions[id]);
const getSubgoalStarts = (episode) => episode.gold.map(([, start]) => start);
// Returns [symbol, colour]. Non-ALFRED actions use their name, and hues spaced by the golden angle.
const getActionStyle = (name) => (Object.hasOwn(ACTION_STYLES, name) ? ACTION_STYLES[name]
  : [name.toLowerCase(), `hsl(${137.5 * data.actions.indexOf(name) + 215} 45% 38%)`]);

function renderAction(name, object = "") {
  const [symbol, colour] = getActionStyle(name);
  const cell = createElement("div", "action", symbol, ...(object ? [createElement("small", "", object)] : []));
  cell.style.background = colour;
  cell.title = `${name} ${object}`.trim();
  return cell;
}

function createActionRow(label, actionIds, objects = {}, decorate = () => {}) {
  const items = actionIds.map((id, index) => {
    const name = data.actions[id], textLength = Math.max(getActionStyle(name)[0].length, objects[index]?.length ?? 0);
    const render = () => {
      const cell = renderAction(name, objects[index]);
      decorate(cell, index);
      return cell;
    };
    return { start: index, end: index + 1, minWidth: textLength > 1 ? CHARACTER_WIDTH * textLength + 8 : 0, render };
  });
  return { label, items };
}

// `minWidth` fits the longest word, and limits `text` to about three lines.
function createTextItem(text, start, end, decorate = () => {}) {
  const maxWordLength = Math.max(...text.split(/\s+/).map((word) => word.length));
  const render = (isContinuation) => {
    const box = createElement("div", "span", isContinuation ? `… ${text}` : text);
    decorate(box);
    return box;
  };
  return { start, end, render, minWidth: CHARACTER_WIDTH * Math.min(Math.max(maxWordLength, text.length / 3 + 4), 30) + 14 };
}

function createGoldRow(subgoals, decorate = () => {}) {
  const items = subgoals.map(([type, start, end], step) => createTextItem(formatAction(type), start, end, (box) => {
    box.classList.add("gold");
    box.prepend(createElement("b", "step", step + 1), " ");
    decorate(box, step);
  }));
  return { label: "gold", items: items.map((item) => ({ ...item, minWidth: item.minWidth + 18 })) };
}

// Column 2i + 1 is action i. Even columns hold the items that span no action.
const getColumnRange = ({ start, end }) => (start === end ? [2 * start, 2 * start + 1] : [2 * start + 1, 2 * end]);

function computeColumnWidths(rows, actionCount) {
  const widths = Array.from({ length: 2 * actionCount + 1 }, (_, column) => ACTION_WIDTH * (column % 2));
  const itemsByLength = rows.flatMap((row) => row.items).sort((a, b) => a.end - a.start - (b.end - b.start));
  for (const item of itemsByLength) {
    const [start, end] = getColumnRange(item), deficit = item.minWidth - sum(widths.slice(start, end));
    for (let column = start; deficit > 0 && column < end; column += 2) {
      widths[column] += deficit / Math.max(item.end - item.start, 1);
    }
  }
  return widths;
}

// Returns the column range of each line. A line ends at an action index in `breaks` if it is then at least half full.
function wrapColumns(widths, maxWidth, breaks) {
  const ranges = [];
  for (let start = 0; start < widths.length; start = ranges.at(-1)[1]) {
    let end = start, lineWidth = 0, preferredEnd = null;
    while (end < widths.length && (!lineWidth || lineWidth + widths[end] <= maxWidth)) {
      lineWidth += widths[end++];
      if (lineWidth > maxWidth / 2 && breaks.includes(end / 2)) preferredEnd = end;
    }
    ranges.push([start, end < widths.length ? preferredEnd ?? end : end]);
  }
  return ranges;
}

function renderTimeline(rows, actionCount, width, { boundaries = [], breaks = boundaries, labelWidth = 90 } = {}) {
  labelWidth = Math.min(labelWidth, width / 3);
  const widths = computeColumnWidths(rows, actionCount), contentWidth = width - labelWidth;
  const lines = wrapColumns(widths, contentWidth, breaks).map(([lineStart, lineEnd]) => {
    const line = createElement("div", "line"), lineWidths = widths.slice(lineStart, lineEnd);
    const tracks = [...lineWidths, Math.max(contentWidth - sum(lineWidths), 0)].map((size) => `minmax(0, ${size}fr)`);
    line.style.gridTemplateColumns = `${labelWidth}px ${tracks.join(" ")}`;
    // A null `rowNumber` spans all rows.
    const appendCell = (cell, rowNumber, start, end) => {
      cell.style.gridArea = rowNumber ? `${rowNumber} / ${start - lineStart + 2} / auto / ${end - lineStart + 2}`
        : `1 / ${start - lineStart + 2} / ${rows.length + 1} / auto`;
      return line.appendChild(cell);
    };
    rows.forEach(({ label, items }, index) => {
      appendCell(createElement("div", "label", label), index + 1, lineStart - 1, lineStart).title = label;
      const cells = new Map();
      for (const item of items) {
        const [start, end] = getColumnRange(item), key = `${start}:${end}`;
        if (end <= lineStart || start >= lineEnd) continue;
        const clippedRange = [Math.max(start, lineStart), Math.min(end, lineEnd)];
        const className = sum(widths.slice(...clippedRange)) < item.minWidth / 2 ? "cell truncated" : "cell";
        if (!cells.has(key)) cells.set(key, appendCell(createElement("div", className), index + 1, ...clippedRange));
        cells.get(key).append(item.render(start < lineStart));
      }
    });
    for (const column of boundaries.map((actionIndex) => 2 * actionIndex + 1)) {
      if (column > 1 && column >= lineStart && column < lineEnd) appendCell(createElement("div", "boundary"), null, column);
    }
    return line;
  });
  return createElement("div", "timeline", ...lines);
}

function showLegend(...extraEntries) {
  const names = data.actions.filter((name) => Object.hasOwn(ACTION_STYLES, name) && ACTION_STYLES[name][0].length === 1);
  const entries = names.map((name) => createElement("span", "", renderAction(name), formatAction(name)));
  getElement("legend").append(...entries, ...extraEntries);
}
