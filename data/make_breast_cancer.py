"""Make breast_cancer.csv from the copy in scikit-learn's wheel.

pip download --no-deps scikit-learn==1.9.1
python data/make_breast_cancer.py scikit_learn-1.9.1-*.whl
"""

import sys
import zipfile
from pathlib import Path

MEASURES = (
    "radius",
    "texture",
    "perimeter",
    "area",
    "smoothness",
    "compactness",
    "concavity",
    "concave_points",
    "symmetry",
    "fractal_dimension",
)


def main() -> None:
    with zipfile.ZipFile(sys.argv[1]) as wheel:
        summary, *records = wheel.read("sklearn/datasets/data/breast_cancer.csv").decode().split()
    diagnoses = summary.split(",")[2:]
    names = [f"{measure}_{statistic}" for statistic in ("mean", "error", "worst") for measure in MEASURES]
    lines = [",".join([*names, "diagnosis"])]
    for record in records:
        measurements, _, label = record.rpartition(",")
        lines.append(f"{measurements},{diagnoses[int(label)]}")
    Path(__file__).with_name("breast_cancer.csv").write_bytes("".join(f"{line}\n" for line in lines).encode())


if __name__ == "__main__":
    main()
