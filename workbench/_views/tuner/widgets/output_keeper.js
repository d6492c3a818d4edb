// Writes a Tuner's findings into the notebook after the page was reloaded. See output_keeper.py.

const nameOf = (output) => output.metadata.workbench;
const asOutput = ([data, metadata]) => ({ output_type: "display_data", data, metadata });
const namesIn = (cell) => Array.from({ length: cell.outputs.length }, (_, index) => nameOf(cell.outputs.get(index)));

// Whether the notebook was last saved before the cell ran. If the cell is up to date and has no such outputs at all,
// something else has taken them, such as an Output widget.
function isOutdated(cell, count, outputs) {
  const names = namesIn(cell);
  return !names.includes(nameOf(outputs[0])) && (cell.executionCount !== count || names.some(Boolean));
}

function renew(cell, count, outputs) {
  const renewed = (globalThis.workbenchRenewedCells ??= new WeakSet()); // A cell may show several Tuners.
  if (!renewed.has(cell)) cell.outputs.clear();
  renewed.add(cell);
  cell.executionCount = count;
  cell.trusted = true; // All that it now holds comes from its kernel.
  outputs.forEach((output) => cell.outputs.add(output));
}

function write(notebook, outputs, counts) {
  for (const cell of [...notebook.cells].filter((cell) => cell.type === "code")) {
    if (Object.hasOwn(counts, cell.id) && isOutdated(cell, counts[cell.id], outputs)) renew(cell, counts[cell.id], outputs);
    for (const output of outputs) {
      const index = namesIn(cell).indexOf(nameOf(output));
      const isSame = ([type, content]) => JSON.stringify(cell.outputs.get(index).data[type]) === JSON.stringify(content);
      if (index >= 0 && !Object.entries(output.data).every(isSame)) cell.outputs.set(index, output);
    }
  }
}

function initialize({ model }) {
  const manager = model.widget_manager;
  const context = manager.context; // Only JupyterLab and Notebook have one.
  if (!context) return;
  document.head.insertAdjacentHTML("beforeend", "<style>.wb-reloaded { display: none !important }</style>");
  model.on("msg:custom", ({ outputs, counts }) => write(context.model, outputs.map(asOutput), counts));
  manager.get_model(model.get("panel_id")).then((panel) => {
    // Jupyter marks a widget as dead after a restart, but not after a shutdown.
    context.sessionContext.kernelChanged.connect(() => { panel.comm_live = false; });
    model.send({ event: "loaded" });
  });
}

export default { initialize };
