const AXIS = 70, GAP = 24, NARROWEST = 230, WIDEST = 440;
const views = new Map();

// Vega-Lite cannot fit facets to a container, so the panels are sized and wrapped here.
function fitted(figure) {
  const spec = JSON.parse(figure.querySelector("script").textContent);
  const room = Math.max(NARROWEST, figure.clientWidth - AXIS);
  const panels = (row) => new Set(row.data.values.map((each) => each[row.facet.field])).size;
  const fitting = Math.max(1, Math.floor((room + GAP) / (NARROWEST + GAP)));
  const columns = Math.min(fitting, Math.max(...spec.vconcat.map(panels)));
  const width = Math.min(WIDEST, Math.floor((room + GAP) / columns - GAP));
  for (const row of spec.vconcat) {
    row.columns = Math.min(columns, panels(row));
    row.title = { text: row.title, limit: room + AXIS - GAP };
    Object.assign(row.spec, { width, height: Math.round(width * spec.usermeta.aspect) });
  }
  spec.config.header.labelLimit = width;
  if (fitting === 1) Object.assign(spec.config.legend, { columns: 2, layout: { direction: "vertical" } });
  return spec;
}

async function draw(figure) {
  const spec = fitted(figure);
  const rows = spec.vconcat.reduce((count, row) => count + row.data.values.length, 0);
  const options = { actions: false, renderer: rows > 5000 ? "canvas" : "svg" };
  views.get(figure)?.finalize();
  views.set(figure, (await vegaEmbed(figure.querySelector(".chart"), spec, options)).view);
}

async function save(figure, format) {
  const link = document.createElement("a");
  link.href = await views.get(figure).toImageURL(format, format === "png" ? 2 : 1);
  link.download = `${figure.id}.${format}`;
  link.click();
}

async function drawAll() {
  document.body.ariaBusy = true;
  for (const figure of document.querySelectorAll("figure")) {
    await draw(figure);
    await new Promise(setTimeout); // Lets the page be read and scrolled meanwhile.
  }
  document.body.ariaBusy = false;
}

for (const button of document.querySelectorAll(".export button")) {
  button.addEventListener("click", () => save(button.closest("figure"), button.value));
}

let drawing = drawAll(), drawnAt = innerWidth;
addEventListener("resize", () => {
  drawing = drawing.then(() => {
    if (innerWidth === drawnAt) return;
    drawnAt = innerWidth;
    return drawAll();
  });
});
