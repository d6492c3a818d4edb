"""Fuses neighbouring stages: each band goes through all of them while it is in the cache.

An array that no other phase needs never exists as a whole. Each task keeps only its current band of it.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from workbench._engines.native.band_layout import BandLayout, is_large
from workbench._engines.native.stages import Stage
from workbench._kernels.runtime.buffers import Scratch
from workbench._kernels.runtime.program import KernelCall

_MOST_STAGES = 32
"""The most stages that are gathered into a phase, or that wait in one chain. It keeps planning linear in the depth."""


@dataclass(eq=False)
class _Group:
    """Stages that share a phase."""

    stages: list[Stage] = field(default_factory=list)
    stored: set[Scratch] = field(default_factory=set)
    """The outputs of lazy stages that a later phase reads."""


def _scratches(phase: Sequence[KernelCall] | _Group) -> set[Scratch]:
    return {scratch for call in (phase.stages if isinstance(phase, _Group) else phase) for scratch in call.scratches()}


def _can_share_phase(stages: Sequence[Stage]) -> bool:
    """Whether stages have the same sites, and each finds all that it reads when its band's turn comes."""
    written = {stage.output for stage in stages}
    is_ready = not any(written.intersection(stage.whole_inputs()) for stage in stages)
    return is_ready and len({stage["sites"] for stage in stages}) == 1


class _Schedule:
    """Puts the calls into phases, in order. A lazy stage waits for its readers."""

    def __init__(self, phases: Sequence[Sequence[KernelCall]]) -> None:
        self.phases: list[Sequence[KernelCall] | _Group] = []
        self._open = _Group()
        self._lazy: dict[Scratch, Stage] = {}
        self._stored: set[Scratch] = set()
        self._chain_lengths: Counter[Scratch] = Counter()
        every_call = [call for calls in phases for call in calls]
        mentions = Counter(scratch for call in every_call for scratch in set(call.scratches()))
        awaited = {scratch for call in every_call if isinstance(call, Stage) for scratch in call.waits_for}
        for calls in phases:
            others = [call for call in calls if not isinstance(call, Stage)]
            for stage in (call for call in calls if isinstance(call, Stage)):
                output = stage.output
                if output and output.memory is None and (stage.lazy or (output in awaited and mentions[output] == 2)):
                    self._put_off(stage, output)
                else:
                    self._add(stage)
            if others:
                self._store([scratch for call in others for scratch in call.scratches()])
                self._close()
                self.phases.append(others)
        self._close()

    def _put_off(self, stage: Stage, output: Scratch) -> None:
        self._lazy[output] = stage
        self._chain_lengths[output] = 1 + sum(self._chain_lengths[scratch] for _, scratch in stage.operands())
        if self._chain_lengths[output] > _MOST_STAGES:
            self._store([output])
            del self._lazy[output], self._chain_lengths[output]

    def _close(self) -> None:
        if self._open.stages:
            self.phases.append(self._open)
            self._open = _Group()

    def _store(self, scratches: Collection[Scratch]) -> None:
        """See that those arrays exist as a whole."""
        for scratch in scratches:
            if scratch in self._lazy and scratch not in self._stored:
                self._add(self._lazy[scratch])
                self._open.stored.add(scratch)
                self._stored.add(scratch)

    def _with_lazy_inputs(self, stage: Stage) -> list[Stage]:
        """The lazy stages that can run in a stage's bands, and then that stage. The other inputs are stored."""
        self._store(stage.whole_inputs())
        stages = []
        for _, scratch in stage.operands():
            if scratch in self._lazy and scratch is not stage.output:
                if self._lazy[scratch]["sites"] == stage["sites"]:
                    stages += self._with_lazy_inputs(self._lazy[scratch])
                else:
                    self._store([scratch])
        return [*stages, stage]

    def _add(self, stage: Stage) -> None:
        stages = self._with_lazy_inputs(stage)
        if len(self._open.stages) >= _MOST_STAGES or not _can_share_phase(self._open.stages + stages):
            self._close()
        self._open.stages = list(dict.fromkeys(self._open.stages + stages))


def in_bands(phases: Sequence[Sequence[KernelCall]]) -> list[Sequence[KernelCall]]:
    """The same work, with the stages fused."""
    scheduled = _Schedule(phases).phases
    uses: Counter[Scratch] = Counter()
    for phase in scheduled:
        uses.update(_scratches(phase))

    def is_local(stage: Stage, group: _Group) -> bool:
        if stage.output is None or stage.output.memory is not None:
            return False
        return stage.output not in group.stored if stage.lazy else uses[stage.output] == 1

    fused: list[Sequence[KernelCall]] = []
    went_forward = False
    for phase in scheduled:
        streams = any(map(is_large, _scratches(phase)))
        is_reversed = streams and went_forward and isinstance(phase, _Group)
        went_forward = not is_reversed if streams else went_forward
        if isinstance(phase, _Group):
            local = [stage.output for stage in phase.stages if stage.output is not None and is_local(stage, phase)]
            fused.append([BandLayout(phase.stages, local, is_reversed=is_reversed).call()])
        else:
            fused.append(phase)
    return fused
