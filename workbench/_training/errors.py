"""The error of a run whose numbers are no longer finite."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from workbench._training.run import Run


class DivergedError(FloatingPointError):
    """The loss became NaN or infinite. `run` is the failed run, as of its last good state."""

    run: "Run"


def diverged(what: str) -> DivergedError:
    return DivergedError(f"training diverged: {what}; try a lower learning rate, or scale the inputs and targets")
