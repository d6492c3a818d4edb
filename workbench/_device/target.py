"""The processor that a model is compiled for, as users name it."""

import re
from dataclasses import KW_ONLY, dataclass

from workbench._checks import one_of, real_number
from workbench._values import Replaceable

CORES = {"cortex-m4": "Cortex-M4", "cortex-m0plus": "Cortex-M0+"}
"""Each core's name in a `Target`, and in text."""
M4, M0PLUS = CORES
PREFERENCES = ("speed", "size")

_MOST_MHZ = 10_000
_SPELLINGS = {M4: r"m4f?", M0PLUS: r"m0(\+|p|plus)"}
_RELATIVES = {M4: r"m(7|33|35p|52|55|85)f?", M0PLUS: r"m(0|1|3|23)"}
"""Arm's other cores: those with the M4's DSP instructions, and those without."""


@dataclass(frozen=True, repr=False)
class Target(Replaceable):
    """The processor that a model's C is tuned for, and that its footprint is counted on.

    The C for either core compiles for any 32-bit processor and for your PC, and gives the same integers everywhere. The
    time is always counted for the core that you name, even if your chip has a related one.

    A model that `shrink` has found remembers its target, with the kernels that were chosen. That lasts through `save`,
    `quantize`, `prune` and further training. Wherever you leave `target` out, the remembered one is used, or `Target()`
    if there is none. If you give a target with the same core and no `prefer`, the model keeps its kernels too.

    Args:
        core: `"cortex-m4"` or `"cortex-m0plus"`. The code for the first also suits a Cortex-M7 or M33 with the DSP
            instructions. The code for the second suits any other 32-bit processor.
        mhz: The clock rate in megahertz, above 0 and at most 10,000. With it, footprints, budgets and tables have
            `milliseconds`.
        prefer: `"speed"` for the quickest kernels, or `"size"` for those that take the least flash, however slow they
            are. The second matters where the whole model has only a few kB. None lets `shrink` choose, and means speed
            for a model that `shrink` has not found.

    Raises:
        TypeError: If `core` is not a string, or `mhz` is not a number.
        ValueError: If `mhz` is out of range, or `core` or `prefer` is not one of those values. For another core, the
            message says which of the two to give.

    Example:
        >>> Target("cortex-m0plus", mhz=133).replace(prefer="size")
        Target('cortex-m0plus', mhz=133, prefer='size')
    """

    core: str = M4
    _: KW_ONLY
    mhz: float | None = None
    prefer: str | None = None

    def __post_init__(self) -> None:
        self._set(core=checked_core("core", self.core))
        if self.mhz is not None:
            self._set(mhz=checked_mhz("mhz", self.mhz))
        if self.prefer is not None:
            self._set(prefer=str(one_of("prefer", self.prefer, PREFERENCES)))

    def __repr__(self) -> str:
        """The code that rebuilds the target. It names the core even where that is the default."""
        options = [f"{name}={value!r}" for name in ("mhz", "prefer") if (value := getattr(self, name)) is not None]
        return f"Target({', '.join([repr(self.core), *options])})"


def checked_core(name: str, core: object) -> str:
    rule = f"{name} ({core!r:.60}) must be {M4!r} or {M0PLUS!r}"
    if not isinstance(core, str):
        raise TypeError(rule)
    if core not in CORES:
        raise ValueError(f"{rule}; {_core_advice(core)}")
    return str(core)


def _core_advice(core: str) -> str:
    short = re.sub(r"^(arm)?(cortex|c)?", "", re.sub(r"[\s_-]", "", core.lower()))
    for known, title in CORES.items():
        if re.fullmatch(_SPELLINGS[known], short):
            return f"did you mean {known!r}?"
        if re.fullmatch(_RELATIVES[known], short):
            return f"give {known!r}, whose code suits that core, though the time will be counted for a {title}"
    return (
        f"give {M4!r} for a chip with a Cortex-M4, M7 or M33, and {M0PLUS!r} for any other 32-bit chip, such as an "
        "RP2040 or an ESP32. The time is counted for the core that you give"
    )


def checked_mhz(name: str, mhz: object) -> float:
    rate = real_number(name, mhz, above=0)
    if rate > _MOST_MHZ:
        raise ValueError(f"{name} ({mhz}) must be at most {_MOST_MHZ:,}; it is in megahertz, so for 64 MHz write 64")
    return int(rate) if rate.is_integer() else rate


def checked_target(target: object, remembered: Target | None = None) -> Target:
    """What a user's `target` argument means for a model that `shrink` may have found for the `remembered` one.

    On that core the model keeps the kernels that it was found with, unless the argument names others. So the target of
    a budget, which may leave them open, gives C that fits.
    """
    if target is None:
        return remembered or Target()
    if not isinstance(target, Target):
        core = target if isinstance(target, str) and target in CORES else M4
        raise TypeError(f"target ({target!r:.60}) must be a Target, such as wb.Target({core!r}, mhz=64), or None")
    if remembered is not None and remembered.core == target.core and target.prefer is None:
        return target.replace(prefer=remembered.prefer)
    return target


def target_in_words(target: Target) -> str:
    """The target as it is named in a sentence, such as "a Cortex-M4 at 64 MHz"."""
    clock = "" if target.mhz is None else f" at {target.mhz:g} MHz"
    return f"a {CORES[target.core]}{clock}{' with compact kernels' if target.prefer == 'size' else ''}"
