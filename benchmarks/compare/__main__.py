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
    for name in ("MLP job", "CNN job", "first progress", "Tuner's answer"):
        seconds: dict[Path, list[float]] = {other: [], CHECKOUT: []}
        for round_number in range(rounds + 1):
            for tree in list(seconds)[:: 1 if round_number % 2 else -1]:
                seconds[tree].append(output_of("timings.py", tree, name)["seconds"])
        theirs, ours = (times[1:] for times in seconds.values())  # The first round may have compiled kernels.
        ratios = [new / old for new, old in zip(ours, theirs, strict=True)]
        note = f"{median(ours):.3f} s against {median(theirs):.3f} s; rounds {min(ratios):.2f} to {max(ratios):.2f}"
        report.figure(name, median(ratios), "x time", at_most=1.05, note=note)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__.partition(": ")[2])
    parser.add_argument("commit", help="a commit, or a folder that holds another checkout")
    parser.add_argument("--only", choices=["bits", "speed"])
    parser.add_argument("--rounds", type=int, default=9, help="how often each timing is made on each side")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        other = Path(arguments.commit).resolve()
        if not (other / "workbench").is_dir():
            archive = subprocess.check_output(["git", "archive", "--format=zip", arguments.commit], cwd=CHECKOUT)
            zipfile.ZipFile(io.BytesIO(archive)).extractall(other := Path(folder))
        if arguments.only != "speed":
            compare_bits(other)
        if arguments.only != "bits":
            compare_speed(other, arguments.rounds)
    return 0 if all(met for _, met in report.verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
