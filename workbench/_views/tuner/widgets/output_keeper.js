// Writes a Tuner's findings into the notebook after the page was reloaded. See output_keeper.py.

const nameOf = (output) => output.metadata.workbench;
const asOutput = ([data, metadata]) => ({ output_type: "display_data", data, metadata });

function indexIn(cell, output) {
  for (let index = 0; index < (cell.outputs?.length ?? 0); index++) {
    if (nameOf(cell.outputs.get(index)) === nameOf(output)) return index;
  }
  return -1;
}

// The notebook was last saved before this cell ran, so its outputs are those of an earlier time.
function renew(cell, outputs) {
  const renewed = (globalThis.workbenchRenewedCells ??= new WeakSet()); // A cell may show several Tuners.
  if (!renewed.has(cell)) cell.outputs.clear();
  renewed.add(cell);
  cell.trusted = true; // All that it now holds comes from its kernel.
  outputs.forEach((output) => cell.outputs.add(output));
}

function write(notebook, outputs, cellIds) {
  for (const cell of notebook.cells) {
    if (cell.outputs && cellIds.includes(cell.id) && indexIn(cell, outputs[0]) < 0) renew(cell, outputs);
    for (const output of outputs) {
      const index = indexIn(cell, output);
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
  model.on("msg:custom", ({ outputs, cells }) => write(context.model, outputs.map(asOutput), cells));
  manager.get_model(model.get("panel_id")).then((panel) => {
    // Jupyter marks a widget as dead after a restart, but not after a shutdown.
    context.sessionContext.kernelChanged.connect(() => { panel.comm_live = false; });
    model.send({ event: "loaded" });
  });
}

export default { initialize };
