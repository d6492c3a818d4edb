"""What the benchmarks run on, and the most it can do."""

import importlib.metadata
import platform
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

_CHAINS = 12  # Independent sums: enough to hide a multiply-add's latency, few enough to stay in registers.


def cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()


def vector_instructions() -> str:
    features = binding.get_host_cpu_features()
    return "AVX-512" if features.get("avx512f") else "AVX2" if features.get("avx2") else platform.machine()


def description() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.processor())
    versions = [f"Python {platform.python_version()}"]
    for package in ("numpy", "numba", "torch", "jax"):
        versions += [f"{package} {found.version}" for found in importlib.metadata.distributions(name=package)][:1]
    return (
        f"{name} ({binding.get_host_cpu_name()}), {cores()} cores, {vector_instructions()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}\n{', '.join(versions)}"
    )


def peak_flops(seconds: float = 0.1) -> float:
    """Float32 operations a second, with every core doing nothing but multiply-adds in registers: the best of five."""
    lanes = 16 if vector_instructions() == "AVX-512" else 8
    spin = _multiply_add_loop(lanes)
    spin(1, 0.5)
    rounds = int(seconds * 4e8)
    best = float("inf")
    with ThreadPoolExecutor(cores()) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(spin, [rounds] * cores(), [0.5] * cores()))
            best = min(best, time.perf_counter() - start)
    return 2 * lanes * _CHAINS * rounds * cores() / best


def _multiply_add_loop(lanes: int):
    vector = ir.VectorType(ir.FloatType(), lanes)

    def emit(context, builder, signature, arguments):
        rounds, factor = arguments
        # Otherwise LLVM may split a 512-bit vector in two.
        set.add(builder.function.attributes, f'"min-legal-vector-width"="{32 * lanes}"')
        fma_type = ir.FunctionType(vector, [vector] * 3)
        fma = cgutils.get_or_insert_function(builder.module, fma_type, f"llvm.fma.v{lanes}f32")
        factors = ir.Constant(vector, ir.Undefined)
        for lane in range(lanes):
            factors = builder.insert_element(factors, builder.fptrunc(factor, ir.FloatType()), ir.IntType(32)(lane))
        starts = [[float(chain * lanes + lane) for lane in range(lanes)] for chain in range(_CHAINS)]
        sums = [cgutils.alloca_once_value(builder, ir.Constant(vector, start)) for start in starts]
        with cgutils.for_range(builder, rounds):
            for chain in sums:
                builder.store(builder.call(fma, [builder.load(chain), factors, factors]), chain)
        total = ir.FloatType()(0)  # Every lane is read, so that none is optimised away.
        for chain in sums:
            for lane in range(lanes):
                total = builder.fadd(total, builder.extract_element(builder.load(chain), ir.IntType(32)(lane)))
        return total

    @intrinsic
    def multiply_adds(typing_context, rounds, factor):
        return types.float32(types.int64, types.float64), emit

    return njit(nogil=True)(lambda rounds, factor: multiply_adds(rounds, factor))
