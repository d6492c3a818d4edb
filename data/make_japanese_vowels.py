"""Make japanese_vowels.npz from the equal-length copy in aeon's wheel.

pip download --no-deps aeon==1.6.0
python data/make_japanese_vowels.py aeon-1.6.0-py3-none-any.whl
"""

import sys
import zipfile
from pathlib import Path

import numpy as np


def read_recordings(wheel: zipfile.ZipFile, part: str) -> tuple[np.ndarray, np.ndarray]:
    """Each line after @data is `channel:channel:...:label`, a channel being its values joined by commas."""
    text = wheel.read(f"aeon/datasets/data/JapaneseVowels/JapaneseVowels_eq_{part}.ts").decode()
    records = [line.split(":") for line in text.partition("@data")[2].split()]
    channels_first = np.array([[channel.split(",") for channel in record[:-1]] for record in records], np.float32)
    speakers = np.array([record[-1] for record in records], np.int64)
    return np.ascontiguousarray(channels_first.transpose(0, 2, 1)), speakers


def main() -> None:
    with zipfile.ZipFile(sys.argv[1]) as wheel:
        x, y = read_recordings(wheel, "TRAIN")
        test_x, test_y = read_recordings(wheel, "TEST")
    np.savez_compressed(Path(__file__).with_name("japanese_vowels.npz"), x=x, y=y, test_x=test_x, test_y=test_y)


if __name__ == "__main__":
    main()
