"""What a run that was loaded without its data still knows of it."""

from dataclasses import dataclass
from typing import Any, NoReturn

from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, repr=False)
class UnloadedData:
    """Stands where the `Dataset` would be in the run's experiment. Asking it for samples is an error."""

    input_shape: tuple[int, ...]
    classes: NDArray[Any] | None
    encoder: Any
    train_size: int
    _fingerprint: str
    _source_code: str | None = None

    def __repr__(self) -> str:
        return f"<data not loaded: {self.train_size} training samples of shape {self.input_shape}>"

    def refuse(self) -> NoReturn:
        raise ValueError("this run was loaded without its data; to train it, open it with load_run(path, data)")

    train = validation = test = _train_samples = _validation_samples = property(refuse)
