"""The part of a sweep or a search by which the user stops it, waits for it and prints it."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Self

from workbench._studies.study import Study

_MOST_MESSAGES = 10


class Handle(ABC):
    def __init__(self, study: Study) -> None:
        self._study = study

    def stop(self) -> None:
        """Ask for the work to stop, and return at once. Finished runs are kept, and those in flight are dropped."""
        self._study.stop()

    def wait(self) -> Self:
        """Block until the work is over, raising what it raised. Ctrl-C stops it."""
        self._study.wait()
        return self

    @abstractmethod
    def _train(self) -> bool:
        """Do all its training. False if it was stopped first."""

    @abstractmethod
    def _headline(self) -> str: ...

    @abstractmethod
    def _verdict(self) -> str:
        """What the results so far show, in sentences."""

    def _conclusion(self) -> str:
        messages = list(self._study.messages)
        if len(messages) > _MOST_MESSAGES:
            messages[_MOST_MESSAGES:] = [f"(and {len(messages) - _MOST_MESSAGES} more)"]
        return "\n".join(filter(None, [self._verdict(), *messages]))

    def __repr__(self) -> str:
        return f"{self._headline()}\n{self._conclusion()}".rstrip()


def start(handle: Handle, title: str, *, background: bool) -> None:
    study_of(handle).start(title, partial(train, handle), handle._conclusion, background=background)  # noqa: SLF001


def train(handle: Handle) -> bool:
    return handle._train()  # noqa: SLF001


def study_of(handle: Handle) -> Study:
    return handle._study  # noqa: SLF001


def verdict_of(handle: Handle) -> str:
    return handle._verdict()  # noqa: SLF001
