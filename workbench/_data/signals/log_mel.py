"""The log-mel spectrogram, defined so that a device can compute it frame by frame in integers."""

from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from workbench._checks import flag, real_number, whole_number
from workbench._data.signals.recording import checked_recording, require_mono
from workbench._values import Value

# All decibels are relative to a sine of full scale in the lowest band.
RANGE_DB = 52.0
"""With `level`, how far below a window's loudest value its floor lies."""
QUIETEST_DB = -68.0
"""With `level`, a window is never amplified by more than this, so silence stays at the floor."""
MAX_FRAME = 4096
_FLOOR_DB = -100.0  # The rounding noise of int16 samples stays under it.
_MAX_BANDS = 256
_MAX_SLOPE = 511  # A device adds up a slope's powers in 32 bits, so each doubling of their number costs it a bit.
_FRAMES_AT_ONCE = 2048


@dataclass(frozen=True, repr=False)
class LogMel(Value):
    """A log-mel spectrogram: the power of a sound in each frequency band over time, in decibels.

    Give it as `features` to `Dataset.from_audio` or `Dataset.from_recordings`, or call it on an array.

    A frame begins every `hop_ms`, from the first sample and with no padding. It gets a Hann window and an FFT whose
    size is the next power of two. Triangular filters of equal area, evenly spaced on the HTK mel scale, sum its power
    into bands. This is librosa's `melspectrogram` with `center=False` and `htk=True`, scaled so that a sine of full
    scale in the lowest band is about 0 dB.

    A device computes the features in integers. They are within about 0.1 dB of these over the 52 dB that `level` keeps,
    from the faintest sound to clipped sound. In frames of over 1,024 samples, a wide band beside a loud pure tone may
    be 0.6 dB off. Their own noise lies about 90 dB under a frame's strongest tone. With `level`, the device's stream
    keeps them in steps of 0.2 dB.

    Args:
        rate: The sample rate in hertz.
        bands: The number of bands, at most 256. Each must hold a frequency of the FFT. One side of a triangle may span
            at most 511 of those frequencies, so the longest frames need about 12 bands.
        frame_ms: The length of a frame in milliseconds. It must span 8 to 4,096 samples.
        hop_ms: The time from one frame to the next in milliseconds, at most `frame_ms`.
        low_hz: The lower edge of the lowest band. If your microphone has a constant offset, choose 60 or more, or the
            offset counts as sound.
        high_hz: The upper edge of the highest band. None means half the rate, which is also the limit.
        level: Whether a window's values are relative to its loudest one, from -52 to 0 dB, so that distance and
            microphone gain do not matter. Sound that stays under -68 dB is not amplified to 0. Use False if loudness is
            what tells your classes apart; the floor is then -100 dB.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is outside these limits.

    Example:
        >>> LogMel(8000)(np.sin(np.arange(8000))).shape
        (49, 20)
    """

    rate: int
    _: KW_ONLY
    bands: int = 20
    frame_ms: float = 32
    hop_ms: float = 20
    low_hz: float = 20
    high_hz: float | None = None
    level: bool = True

    def __post_init__(self) -> None:
        rate = whole_number("rate", self.rate, minimum=1)
        low_hz = real_number("low_hz", self.low_hz, minimum=0, below=rate / 2)
        if self.high_hz is not None:
            self._set(high_hz=real_number("high_hz", self.high_hz, above=low_hz, maximum=rate / 2))
        self._set(
            rate=rate,
            bands=whole_number("bands", self.bands, minimum=1),
            frame_ms=real_number("frame_ms", self.frame_ms, above=0),
            hop_ms=real_number("hop_ms", self.hop_ms, above=0, maximum=self.frame_ms),
            low_hz=low_hz,
            level=flag("level", self.level),
        )
        if not 8 <= self.frame_ms * rate / 1000 <= MAX_FRAME:
            raise ValueError(f"frame_ms ({self.frame_ms:g}) must span 8 to {MAX_FRAME:,} samples at {rate:,} Hz")
        if hop_steps(self) < 1:
            raise ValueError(f"hop_ms ({self.hop_ms:g}) must span at least one sample at {rate:,} Hz")
        if self.bands > _MAX_BANDS:
            raise ValueError(f"bands ({self.bands}) must be at most {_MAX_BANDS}")
        if not mel_filters(self).any(axis=0).all():
            raise ValueError(
                f"bands ({self.bands}) must each hold a frequency, but those of a frame of {self.frame_ms:g} ms lie "
                f"{rate / fft_size(self):g} Hz apart; use fewer bands, longer frames or a wider range"
            )
        if (slope := np.diff(mel_edges(self)).max() * fft_size(self) / rate) > _MAX_SLOPE:
            raise ValueError(
                f"bands ({self.bands}) must each fall over at most {_MAX_SLOPE} frequencies of a frame, which a device "
                f"sums precisely, but the last has {slope:,.0f}; use more bands, shorter frames or a lower high_hz"
            )

    def __call__(self, recording: ArrayLike) -> NDArray[np.float32]:
        """Compute the spectrogram of a sound, which counts as one window.

        Args:
            recording: One channel of sound at `rate`. Full scale is 1, or 32,768 for int16.

        Returns:
            A float32 array of shape (frames, bands), in decibels.

        Raises:
            TypeError: If `recording` is not an array of numbers.
            ValueError: If the sound has several channels, is not finite, or is shorter than a frame.
        """
        values = require_mono(checked_recording(recording, "recording"), "recording")
        if len(values) < frame_steps(self):
            raise ValueError(f"recording ({len(values)} samples) must be at least a frame of {frame_steps(self)} long")
        frames = decibels(self, values[:, 0])
        return levelled(frames) if self.level else frames


def frame_steps(features: LogMel) -> int:
    return round(features.frame_ms * features.rate / 1000)


def hop_steps(features: LogMel) -> int:
    return round(features.hop_ms * features.rate / 1000)


def fft_size(features: LogMel) -> int:
    """The power of two to which zeros at its end extend a frame."""
    return 1 << (frame_steps(features) - 1).bit_length()


def frame_count(features: LogMel, steps: int) -> int:
    """How many whole frames lie in so many samples."""
    return max(0, (steps - frame_steps(features)) // hop_steps(features) + 1)


def floor_db(features: LogMel) -> float:
    """The least value of a band, before `level` is applied."""
    return QUIETEST_DB - RANGE_DB if features.level else _FLOOR_DB


def taper(features: LogMel) -> NDArray[np.float64]:
    """The periodic Hann window of a frame."""
    steps = frame_steps(features)
    return 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(steps) / steps)


def power_gain(features: LogMel) -> float:
    """The factor on a tapered frame's squared spectrum that gives a sine of full scale the power 1."""
    return (4 / frame_steps(features)) ** 2


def mel_edges(features: LogMel) -> NDArray[np.float64]:
    """In hertz: band b rises from edge b to edge b + 1, and falls to edge b + 2."""
    limits = np.array([features.low_hz, features.high_hz or features.rate / 2])
    low, high = np.log1p(limits / 700)
    edges = 700 * np.expm1(np.linspace(low, high, features.bands + 2))
    edges[[0, -1]] = limits
    return np.asarray(edges)


@lru_cache(maxsize=8)
def band_gains(features: LogMel) -> NDArray[np.float64]:
    """The factor on each band's power that gives its filter the area of the first, so that white noise is flat."""
    edges = mel_edges(features)
    gains = (edges[2] - edges[0]) / (edges[2:] - edges[:-2])
    gains.flags.writeable = False
    return np.asarray(gains)


@lru_cache(maxsize=8)
def mel_filters(features: LogMel) -> NDArray[np.float64]:
    """The weight of each frequency in each band: (fft_size / 2 + 1, bands). Two neighbours' weights add up to 1."""
    edges = mel_edges(features)
    hertz = np.fft.rfftfreq(fft_size(features), 1 / features.rate)
    triangles = [np.interp(hertz, edges[band : band + 3], (0, 1, 0)) for band in range(features.bands)]
    filters = np.stack(triangles, axis=1)
    filters.flags.writeable = False
    return filters


def decibels(features: LogMel, sound: NDArray[Any]) -> NDArray[np.float32]:
    """The (frames, bands) of one channel whose full scale is 1, before `level` is applied."""
    from scipy.fft import rfft  # It is slow to import.

    out = np.empty((frame_count(features, len(sound)), features.bands), np.float32)
    if not len(out):
        return out
    frames = sliding_window_view(sound, frame_steps(features))[:: hop_steps(features)]
    window = taper(features)
    filters = mel_filters(features) * (power_gain(features) * band_gains(features))
    floor = 10 ** (floor_db(features) / 10)
    for start in range(0, len(out), _FRAMES_AT_ONCE):
        some = slice(start, start + _FRAMES_AT_ONCE)
        spectrum = rfft(frames[some] * window, fft_size(features))
        out[some] = 10 * np.log10(np.maximum((spectrum.real**2 + spectrum.imag**2) @ filters, floor))
    return out


def levelled(windows: NDArray[np.float32]) -> NDArray[np.float32]:
    """Each window of (..., frames, bands) relative to its loudest value."""
    loudest = np.maximum(windows.max(axis=(-2, -1), keepdims=True), np.float32(QUIETEST_DB))
    return np.asarray(np.maximum(windows - loudest, np.float32(-RANGE_DB)))
