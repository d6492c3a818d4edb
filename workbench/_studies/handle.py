"""The part of a sweep or a search by which the user stops it, waits for it and prints it."""

from abc import ABC, abstractmethod
from typing import Self

from workbench._studies.progress import StudyReport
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

    @property
    def _status(self) -> str:
        return self._study.status

    @property
    def _error(self) -> BaseException | None:
        return self._study.error

    @property
    def _messages(self) -> list[str]:
        return list(self._study.messages)

    @property
    def _progress(self) -> StudyReport:
        return self._study.tally.report

    @abstractmethod
    def _headline(self) -> str: ...

    @abstractmethod
    def _verdict(self) -> str:
        """What the results so far show, in sentences."""

    def _conclusion(self) -> str:
        messages = self._messages
        if len(messages) > _MOST_MESSAGES:
            messages[_MOST_MESSAGES:] = [f"(and {len(messages) - _MOST_MESSAGES} more)"]
        return "\n".join(filter(None, [self._verdict(), *messages]))

    def __repr__(self) -> str:
        return f"{self._headline()}\n{self._conclusion()}".rstrip()
