"""Runs a model's C on an emulated Cortex-M4. It needs arm-none-eabi-gcc, unicorn and pyelftools."""

import bisect
import io
import subprocess
from collections import Counter

import numpy as np
import unicorn
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from unicorn import arm_const

_OPTIONS = "-mthumb -std=c99 -pedantic -Wall -Wextra -Werror -ffunction-sections -fdata-sections -nostdlib"
_EXIT, _CODE, _RAM = 0x100, 0x1000, 0x2000_0000
_STACK_BYTES, _GUARD_BYTES, _PAGE = 4096, 64, 4096
_UNTOUCHED = b"\xa5"


class CortexM4:
    """Only NAME_run is linked, with what it needs, so `flash_bytes` is what it adds to a program.

    Code for `cpu="cortex-m3"` has no DSP instructions. No C library is linked, nor the compiler's unless `options` say.
    """

    def __init__(self, source, *, cpu="cortex-m4", options=("-O2",)):
        image, entry = source.with_suffix(f".{cpu}.elf"), f"{source.stem}_run"
        linking = f"-Wl,--gc-sections,-Ttext={_CODE:#x},--entry={entry}"
        command = ["arm-none-eabi-gcc", f"-mcpu={cpu}", *_OPTIONS.split(), source, *options, linking, "-o", image]
        built = subprocess.run(command, capture_output=True, text=True)
        assert built.returncode == 0, built.stderr
        elf = ELFFile(io.BytesIO(image.read_bytes()))
        loaded = [it for it in elf.iter_sections() if it["sh_flags"] & SH_FLAGS.SHF_ALLOC and it["sh_size"]]
        assert not any(it["sh_flags"] & SH_FLAGS.SHF_WRITE for it in loaded), "it has mutable globals"
        self._contents = {it["sh_addr"]: it.data() for it in loaded}
        self.flash_bytes = sum(map(len, self._contents.values()))
        symbols = [it for it in elf.get_section_by_name(".symtab").iter_symbols() if it["st_info"].type == "STT_FUNC"]
        self.function_bytes = {it.name: it["st_size"] for it in symbols}
        self._functions = sorted((it["st_value"] - 1, it.name) for it in symbols)
        self._entry = elf["e_entry"]
        self.stack_bytes = 0

    def run(self, sample, outputs, arena_bytes, *, on_block=None):
        """The output for an int8 sample. Raises if it writes anywhere but there, in the arena and on the stack."""
        core = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB | unicorn.UC_MODE_MCLASS)
        core.ctl_set_cpu_model(arm_const.UC_CPU_ARM_CORTEX_M4)
        core.mem_map(0, (self.flash_bytes // _PAGE + 4) * _PAGE, unicorn.UC_PROT_READ | unicorn.UC_PROT_EXEC)
        for address, content in self._contents.items():
            core.mem_write(address, content)
        sizes = [_STACK_BYTES, sample.size, 2 * outputs, arena_bytes]
        stack, source, target, arena, end = np.cumsum([0, *(it // 8 * 8 + _GUARD_BYTES for it in sizes)]).tolist()
        before = bytearray(_UNTOUCHED * (end // _PAGE + 1) * _PAGE)
        before[source : source + sample.size] = sample.astype(np.int8).tobytes()
        core.mem_map(_RAM, len(before))
        core.mem_write(_RAM, bytes(before))
        registers = {"R0": _RAM + source, "R1": _RAM + target, "R2": _RAM + arena, "SP": _RAM + _STACK_BYTES}
        for register, value in (registers | {"LR": _EXIT + 1}).items():
            core.reg_write(getattr(arm_const, f"UC_ARM_REG_{register}"), value)
        if on_block:
            core.hook_add(unicorn.UC_HOOK_BLOCK, on_block)
        core.emu_start(self._entry, _EXIT)
        after = core.mem_read(_RAM, len(before))
        self.stack_bytes = len(after[:_STACK_BYTES].lstrip(_UNTOUCHED))
        for start, size in ((stack, _STACK_BYTES), (target, 2 * outputs), (arena, arena_bytes)):
            before[start : start + size] = after[start : start + size]
        assert after == before, "it wrote outside its memory"
        return np.frombuffer(after, np.int16, outputs, target)

    def instructions(self, sample, outputs, arena_bytes):
        """How many each function executes in a run."""
        visits, counts = Counter(), Counter()

        def count(core, address, size, data):
            visits[address, size] += 1

        self.run(sample, outputs, arena_bytes, on_block=count)
        for (address, size), times in visits.items():
            _, function = self._functions[bisect.bisect(self._functions, address, key=lambda it: it[0]) - 1]
            counts[function] += times * _count_thumb(self._contents[_CODE][address - _CODE :][:size])
        return counts


def _count_thumb(code):
    """A halfword that begins with 11101, 11110 or 11111 takes the next one with it."""
    halfwords, count = iter(np.frombuffer(code, "<u2").tolist()), 0
    for halfword in halfwords:
        count += 1
        if halfword >> 11 >= 0b11101:
            next(halfwords)
    return count
