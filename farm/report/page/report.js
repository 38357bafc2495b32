// Chapters that were stored by earlier releases give no sizes.
const GAP = 24, USUAL = { narrowest: 230, widest: 440, axis: 70 };
const views = new Map();

// Vega-Lite cannot fit facets to a container, so the panels are sized and wrapped here.
function fitted(figure) {
  const spec = JSON.parse(figure.querySelector("script").textContent);
  const panels = (row) => new Set(row.data.values.map((each) => each[row.facet.field])).size;
  const most = Math.max(...spec.vconcat.map(panels));
  for (const [number, row] of spec.vconcat.entries()) {
    const { narrowest, widest, height, axis } = spec.usermeta.sizes?.[number] ?? USUAL;
    // A heat map with numbers in it scrolls where it does not fit, and other panels shrink.
    const room = Math.max(height ? narrowest : USUAL.narrowest, figure.clientWidth - axis);
    const columns = Math.min(most, Math.max(1, Math.floor((room + GAP) / (narrowest + GAP))));
    const width = Math.min(widest, Math.floor((room + GAP) / columns - GAP));
    row.columns = Math.min(columns, panels(row));
    row.title = { text: row.title, limit: room + axis - GAP };
    row.facet.header = { labelLimit: width + GAP / 2 };
    Object.assign(row.spec, { width, height: height ?? Math.round(width * spec.usermeta.aspect) });
  }
  const perLine = Math.max(2, Math.floor(figure.clientWidth / 140));
  Object.assign(spec.config.legend, { columns: perLine });
  if (perLine < 4) spec.config.legend.layout = { direction: "vertical" };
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
