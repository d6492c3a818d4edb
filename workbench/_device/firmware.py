"""The C back end's entry point: a model's two files, and what they take on a device."""

from pathlib import Path
from typing import Any

from workbench._checks import flag
from workbench._data.tables.encoder import Encoder
from workbench._data.task_spec import TaskSpec
from workbench._device.encoding import Encoding
from workbench._device.files import write_sources
from workbench._device.footprint import Footprint, Row
from workbench._device.header import header
from workbench._device.names import check_hides_no_header
from workbench._device.program import Program
from workbench._device.self_test import Runner, self_test
from workbench._device.source import source
from workbench._device.text import checked_identifier
from workbench._disk import PathLike, checked_path
from workbench._extras import pd
from workbench._quant.integers import IntegerModel


class Firmware:
    def __init__(self, model: IntegerModel, spec: TaskSpec, encoder: Encoder | None) -> None:
        self._program = Program(model)
        self._spec = spec
        self._encoding = None if encoder is None else Encoding(encoder, model)
        self._footprint = Footprint(self._program, spec, self._encoding)

    def totals(self) -> dict[str, int]:
        return self._footprint.total._asdict()

    def footprint(self, *, by_layer: bool) -> Any:
        if not flag("by_layer", by_layer):
            return pd.Series(self.totals(), name="footprint on a Cortex-M4")
        rows = self._footprint.layers | self._footprint.others
        return pd.DataFrame(list(rows.values()), index=pd.Index(list(rows), name="layer"), columns=Row._fields)

    def flash_by_layer(self) -> dict[str, int]:
        """The flash of each node of the graph, without what belongs to no layer."""
        return {name: row.flash_bytes for name, row in self._footprint.layers.items()}

    def write(self, directory: PathLike, name: str, run: Runner) -> tuple[Path, Path]:
        check_hides_no_header(checked_identifier("name", name))
        folder = checked_path("directory", directory)
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"directory ({str(directory)!r}) must be a folder, but is a file")
        total = self._footprint.total
        about = name, self._program, self._spec, self._encoding
        texts = header(*about, total), source(*about, self_test(name, self._program, total.instructions, run))
        paths = folder / f"{name}.h", folder / f"{name}.c"
        folder.mkdir(parents=True, exist_ok=True)
        write_sources(dict(zip(paths, texts, strict=True)))
        return paths
