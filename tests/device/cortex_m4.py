"""Runs a model's C on an emulated Cortex-M4. It needs arm-none-eabi-gcc, unicorn and pyelftools, and perhaps Clang."""

import bisect
import io
import re
import subprocess
from collections import Counter

import numpy as np
import unicorn
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from unicorn import arm_const

_OPTIONS = "-mthumb -std=c99 -pedantic -Wall -Wextra -Werror -ffunction-sections -fdata-sections -fstack-usage"
_COMPILERS = {"gcc": ["arm-none-eabi-gcc"], "clang": ["clang", "--target=arm-none-eabi", "-fshort-enums"]}
_EXIT, _CODE, _RAM = 0x100, 0x1000, 0x2000_0000
_STACK_BYTES, _GUARD_BYTES, _PAGE = 4096, 64, 4096
_UNTOUCHED = b"\xa5"


def _tool(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class CortexM4:
    """The source is linked with the compiler's helper routines, and with no C library.

    `flash_bytes` is what it adds to a program: NAME_run and what that needs, or with `whole` all of it.
    Code for `cpu="cortex-m3"` has no DSP instructions.
    """

    def __init__(self, source, *, cpu="cortex-m4", options=("-O2",), compiler="gcc", whole=False):
        compiled, image = source.with_suffix(".o"), source.with_suffix(".elf")
        _tool(*_COMPILERS[compiler], f"-mcpu={cpu}", *_OPTIONS.split(), *options, "-c", source, "-o", compiled)
        frames = re.findall(r":(\w+)\t(\d+)", source.with_suffix(".su").read_text())
        self.frame_bytes = {name: int(size) for name, size in frames}
        self._name = source.stem
        linking = f"-Wl,{'--no' * whole or '-'}-gc-sections,-Ttext={_CODE:#x},--entry={self._name}_run,-z,noexecstack"
        abi = [it for it in options if it.startswith(("-mfloat-abi", "-mfpu"))]
        _tool(
            "arm-none-eabi-gcc", f"-mcpu={cpu}", "-mthumb", *abi, "-nostdlib", compiled, "-lgcc", linking, "-o", image
        )
        elf = ELFFile(io.BytesIO(image.read_bytes()))
        loaded = [it for it in elf.iter_sections() if it["sh_flags"] & SH_FLAGS.SHF_ALLOC and it["sh_size"]]
        assert not any(it["sh_flags"] & SH_FLAGS.SHF_WRITE for it in loaded), "it has mutable globals"
        self._contents = {it["sh_addr"]: it.data() for it in loaded}
        self.flash_bytes = max(address + len(it) for address, it in self._contents.items()) - _CODE
        symbols = [it for it in elf.get_section_by_name(".symtab").iter_symbols() if it["st_info"].type == "STT_FUNC"]
        self.function_bytes = {it.name: it["st_size"] for it in symbols}
        self._functions = sorted((it["st_value"] - 1, it.name) for it in symbols)
        self.stack_bytes = 0

    def run(self, sample, outputs, arena_bytes, *, on_block=None):
        """The output for an int8 sample."""
        _, output, _ = self.call("run", sample.astype(np.int8).tobytes(), 2 * outputs, arena_bytes, on_block=on_block)
        return np.frombuffer(output, np.int16)

    def call(self, function, *buffers, on_block=None):
        """Calls NAME_function with a pointer to each buffer, which is bytes to read or a size to write.

        It returns their contents, and raises if anything else but the stack is written. `result` is then what the
        function returned, and `stack_bytes` the most stack that any call has taken.
        """
        core = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB | unicorn.UC_MODE_MCLASS)
        core.ctl_set_cpu_model(arm_const.UC_CPU_ARM_CORTEX_M4)
        core.mem_map(0, (self.flash_bytes // _PAGE + 4) * _PAGE, unicorn.UC_PROT_READ | unicorn.UC_PROT_EXEC)
        for address, content in self._contents.items():
            core.mem_write(address, content)
        sizes = [_STACK_BYTES, *(it if isinstance(it, int) else len(it) for it in buffers)]
        *starts, end = np.cumsum([it // 8 * 8 + _GUARD_BYTES for it in sizes]).tolist()
        before = bytearray(_UNTOUCHED * (end // _PAGE + 1) * _PAGE)
        places = [slice(start, start + size) for start, size in zip(starts, sizes[1:], strict=True)]
        for place, buffer in zip(places, buffers, strict=True):
            if isinstance(buffer, bytes):
                before[place] = buffer
        core.mem_map(_RAM, len(before))
        core.mem_write(_RAM, bytes(before))
        registers = {f"R{n}": _RAM + start for n, start in enumerate(starts)} | {"SP": _RAM + _STACK_BYTES}
        for register, value in (registers | {"LR": _EXIT + 1}).items():
            core.reg_write(getattr(arm_const, f"UC_ARM_REG_{register}"), value)
        if on_block:
            core.hook_add(unicorn.UC_HOOK_BLOCK, on_block)
        core.emu_start(next(at for at, name in self._functions if name == f"{self._name}_{function}") + 1, _EXIT)
        self.result = core.reg_read(arm_const.UC_ARM_REG_R0)
        after = core.mem_read(_RAM, len(before))
        self.stack_bytes = max(self.stack_bytes, len(after[:_STACK_BYTES].lstrip(_UNTOUCHED)))
        written = [place for place, buffer in zip(places, buffers, strict=True) if isinstance(buffer, int)]
        for place in (slice(_STACK_BYTES), *written):
            before[place] = after[place]
        assert after == before, "it wrote outside its memory"
        return [bytes(after[it]) for it in places]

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
