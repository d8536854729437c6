// Bokeh's own tooltip builds a row for every mark under the pointer before any limit applies, and can leave the window.
const MOST_MARKS = 3, MARGIN_PX = 8, OFFSET_PX = 14;
const tooltip = document.getElementById("tooltip");
let pointer = null;
const hideTooltip = () => { tooltip.hidden = true; };
addEventListener("pointermove", (event) => { pointer = event; }, true);
addEventListener("scroll", hideTooltip, true);

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function showTooltip(hover, { renderer, index, geometry }) {
  const marks = index.line_indices.length ? index.line_indices : index.indices;
  if (!marks.length || !pointer || !Number.isFinite(geometry.sx)) return hideTooltip();
  const describe = (mark) => element("dl", ...hover.tags.flatMap(([label, column, unit]) => {
    const value = renderer.data_source.data[column][mark];
    const text = !unit ? value : Number.isNaN(value) ? "-" : `${+value.toFixed(2)} ${unit}`;
    return [element("dt", label), element("dd", text)];
  }));
  const { clientWidth, clientHeight } = document.documentElement;
  tooltip.hidden = false;
  for (let count = hover.mode === "vline" ? 1 : Math.min(marks.length, MOST_MARKS); count > 0; count--) {
    const others = hover.mode === "vline" ? 0 : marks.length - count;
    tooltip.replaceChildren(...Array.from(marks.slice(0, count), describe));
    if (others) tooltip.append(element("p", `and ${others.toLocaleString("en")} more here`));
    if (tooltip.offsetHeight <= clientHeight / 2) break;
  }
  const place = (at, size, room) => {
    const start = at + OFFSET_PX + size + MARGIN_PX <= room ? at + OFFSET_PX : at - OFFSET_PX - size;
    return `${Math.max(start, MARGIN_PX)}px`;
  };
  tooltip.style.left = place(pointer.clientX, tooltip.offsetWidth, clientWidth);
  tooltip.style.top = place(pointer.clientY, tooltip.offsetHeight, clientHeight);
}

// Draws each figure in the element of its name, and returns their views.
async function draw({ content, elements }) {
  const item = { docid: "page", roots: elements, root_ids: Object.keys(elements) };
  const [manager] = await Bokeh.embed.embed_items({ page: content }, [item]);
  const views = manager.roots.filter((view) => view.model.id in elements);
  for (const view of views) {
    for (const tool of view.model.toolbar.tools) {
      if (tool.type === "HoverTool") tool.callback = { execute: showTooltip };
    }
  }
  return views;
}
