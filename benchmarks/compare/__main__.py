"""`python -m benchmarks.compare COMMIT`: does this checkout give that commit's bits, and as quickly?"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from statistics import median

from benchmarks import report
from benchmarks.compare.searches import CASES
from benchmarks.compare.timings import TIMINGS

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]


def output_of(script: str, tree: Path, *arguments: str) -> dict:
    """Run one of this checkout's scripts on the package, and the standard jobs, of `tree`."""
    command = [sys.executable, "-P", str(HERE / script), *arguments]
    return json.loads(subprocess.check_output(command, cwd=tree, env=os.environ | {"PYTHONPATH": str(tree)}))


def differences(theirs: dict, ours: dict) -> list[str]:
    return [
        f"{case}: {part}"
        for case in theirs | ours
        for part in theirs.get(case, {}) | ours.get(case, {})
        if theirs.get(case, {}).get(part) != ours.get(case, {}).get(part)
    ]


def compare_bits(other: Path) -> None:
    theirs, ours = (output_of("digests.py", tree) for tree in (other, CHECKOUT))
    found = differences(theirs, ours)
    for difference in found:
        report.remark(f"differs: {difference}")
    note = f"of {sum(map(len, ours.values())):,}, from {len(ours)} experiments"
    report.figure("results that differ", len(found), at_most=0, note=note)


def compare_speed(other: Path, rounds: int) -> None:
    for name in TIMINGS:
        seconds: dict[Path, list[float]] = {other: [], CHECKOUT: []}
        for round_number in range(rounds + 1):
            for tree in list(seconds)[:: 1 if round_number % 2 else -1]:
                seconds[tree].append(output_of("timings.py", tree, name)["seconds"])
        theirs, ours = (times[1:] for times in seconds.values())  # The first round may have compiled kernels.
        ratios = [new / old for new, old in zip(ours, theirs, strict=True)]
        note = f"{median(ours):.3g} s against {median(theirs):.3g} s; rounds {min(ratios):.2f} to {max(ratios):.2f}"
        report.figure(name, median(ratios), "x time", at_most=1.05, note=note)


def compare_searches(other: Path) -> None:
    for name in CASES:
        theirs, ours = (output_of("searches.py", tree, name) for tree in (other, CHECKOUT))
        for key, label in {"seconds": f"shrink, {name}", "cpu_seconds": "  CPU time"}.items():
            note = f"{ours[key]:.1f} s against {theirs[key]:.1f} s"
            report.figure(label, ours[key] / theirs[key], "x time", at_most=0.4, note=note)
        # A mean of a few seeds is worse only if it lies under the other's 95% interval.
        note = f"against {theirs['accuracy']:.2f}%"
        least = round(theirs["accuracy"] - theirs["margin"], 2)
        report.figure("  the winner, on fresh seeds", ours["accuracy"], "%", at_least=least, note=note)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__.partition(": ")[2])
    parser.add_argument("commit", help="a commit, or a folder that holds another checkout")
    parser.add_argument("--only", choices=["bits", "speed", "shrink"], help="shrink runs only when named")
    parser.add_argument("--rounds", type=int, default=9, help="how often each timing is made on each side")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        other = Path(arguments.commit).resolve()
        if not (other / "workbench").is_dir():
            archive = subprocess.check_output(["git", "archive", "--format=zip", arguments.commit], cwd=CHECKOUT)
            zipfile.ZipFile(io.BytesIO(archive)).extractall(other := Path(folder))
        if arguments.only in (None, "bits"):
            compare_bits(other)
        if arguments.only in (None, "speed"):
            compare_speed(other, arguments.rounds)
        if arguments.only == "shrink":
            compare_searches(other)
    return 0 if all(met for _, met in report.verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
