"""Turns a recording into a network's inputs, the same way in training and ever after."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from workbench._checks import real_number, whole_number
from workbench._data.inputs import row_chunks
from workbench._data.limits import existing_file
from workbench._data.signals.channels import filled_channels
from workbench._data.signals.clock import log_table
from workbench._data.signals.log_mel import LogMel, decibels, frame_count, frame_steps, hop_steps, levelled
from workbench._data.signals.recording import (
    FULL_SCALE,
    PLAINLY_COUNTS,
    SOUND_SCALE,
    centred,
    checked_recording,
    is_int16,
    require_mono,
)
from workbench._data.signals.sound_files import read_sound, resampled
from workbench._notices import counted

_MAX_STEPS = 1 << 24
_FAR_OVER_FULL_SCALE = 8


@dataclass(frozen=True, repr=False, kw_only=True)
class RecordingEncoder:
    """The encoder of recordings, which cuts one into windows, computes their features and standardises them.

    You get one from `Dataset.encoder` or `Network.encoder`, and call it as `encoder(recording)`. Window k covers the
    time steps from `k * stride` up to `k * stride + window`. An input is (value - mean) / scale, where the value is
    that of a channel or of a band.

    A device takes int16 samples. For sound and for int16 recordings, a sample is value * 32,768, and whole numbers that
    fit stay as they are. For other values the encoder chooses a power of two that covers the training part. If one
    scale is too coarse for some channel, as for air pressure beside acceleration, each channel gets its own scale and
    offset.

    Attributes:
        window: The number of time steps in a window.
        stride: The number of time steps from one window to the next. With features it is a whole number of hops, so
            that overlapping windows share their frames.
        features: The `LogMel`, or None if the inputs are the values themselves.
        means: The mean of each band, or without features of each channel.
        scales: The scale of each band, or without features of each channel.
        sample_scales: For each channel, the scale in a device's sample, which is (value - offset) / scale. The features
            take 32,768 steps of a sample as full scale.
        sample_offsets: For each channel, the offset in that formula. These are 0 where one scale serves all channels.
        silence_db: A window whose loudest value is below this many decibels is silent, and gets no label. It is 15 dB
            under the quietest window in training, and at least -68 dB. It is None unless the features have `level`.
        columns: The names of the channels, if they were the columns of a table; otherwise None.
    """

    window: int
    stride: int
    features: LogMel | None
    means: tuple[float, ...]
    scales: tuple[float, ...]
    sample_scales: tuple[float, ...] = (SOUND_SCALE,)
    sample_offsets: tuple[float, ...] = (0.0,)
    silence_db: float | None = None
    columns: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        check_window(self.window, self.stride, self.features)
        width = self.features.bands if self.features else len(self.columns or self.means)
        if not 0 < width == len(self.means) == len(self.scales):
            raise ValueError(f"an encoder of {width} channels or bands must have a mean and a scale for each")
        if not self.channels == len(self.sample_scales) == len(self.sample_offsets):
            raise ValueError(f"an encoder of {self.channels} channels must have a sample scale and offset for each")

    @property
    def sample_scale(self) -> float:
        """The sample scale of the first channel, which with features is the only one."""
        return self.sample_scales[0]

    @property
    def channels(self) -> int:
        """The number of channels that a recording must have."""
        return 1 if self.features else len(self.means)

    @property
    def input_shape(self) -> tuple[int, int]:
        """The shape of one encoded window: (frames, bands), or without features (window, channels)."""
        return frame_count(self.features, self.window) if self.features else self.window, len(self.means)

    def __call__(self, recording: Any) -> NDArray[np.float32]:
        """Encode a recording as the windows that `Network.predict` takes.

        Args:
            recording: An array of shape (time,) or (time, channels), in which int16 always means a device's samples.
                With features it may be the path of a sound file, and for a sensor log a DataFrame that has the
                `columns`. A recording that is shorter than a window is centred and padded.

        Returns:
            A float32 array of windows, each of the shape `input_shape`.

        Raises:
            FileNotFoundError: If there is no such sound file.
            ValueError: If the recording is empty, damaged or not finite, has other channels, or is plainly on another
                scale than the training data.
        """
        return finished(self, windows_of(self, frames_of(self, values_of(self, recording))))

    def __repr__(self) -> str:
        source = repr(self.features) if self.features else counted(self.channels, "channel")
        return f"<Encoder: windows of {self.window:,} steps every {self.stride:,}, {source}, to {self.input_shape}>"


def check_window(window: int, stride: int, features: LogMel | None) -> None:
    whole_number("window", window, minimum=1)
    whole_number("stride", stride, minimum=1)
    if max(window, stride) > _MAX_STEPS:
        raise ValueError(f"window ({window}) or stride ({stride}) is over the limit of {_MAX_STEPS:,} steps")
    if features is None:
        return
    if not isinstance(features, LogMel):
        raise TypeError(f"features ({features!r:.60}) must be a LogMel or None")
    if window < frame_steps(features):
        raise ValueError(f"window ({window}) must be at least one frame of the features, {frame_steps(features)} steps")
    hop = hop_steps(features)
    if stride % hop:
        nearest = " or ".join(str(hops * hop) for hops in (stride // hop, stride // hop + 1) if hops)
        raise ValueError(f"stride ({stride}) must be a multiple of the features' hop of {hop} steps, such as {nearest}")


def values_of(encoder: RecordingEncoder, recording: Any, name: str = "recording") -> NDArray[Any]:
    """A user's recording as floats of (time, channels), at least a window long.

    It is an array, in which int16 means a device's samples, a sound file's path, or a DataFrame of the channels.
    """
    if encoder.features and isinstance(recording, str | os.PathLike):
        recording = resampled(*read_sound(existing_file(recording)), encoder.features.rate)
        if encoder.sample_scale >= 1:  # Training had counts, where a file has shares.
            recording = recording * np.float32(encoder.sample_scale * FULL_SCALE)
    elif encoder.columns and hasattr(recording, "columns"):
        recording = filled_channels(log_table(recording, name), encoder.columns)
    values = checked_recording(recording, name)
    if encoder.features:
        require_mono(values, name)
    if values.shape[1] != encoder.channels or not len(values):
        shape = np.shape(recording)
        raise ValueError(f"{name} (shape {shape}) must have shape (time, {encoder.channels}), and not be empty")
    if is_int16(np.asarray(recording)):
        values = values * (FULL_SCALE * np.array(encoder.sample_scales)) + np.array(encoder.sample_offsets)
    else:
        _refuse_other_scale(encoder, values, name)
    return centred(values, encoder.window, 0 if encoder.features else encoder.means)


def _refuse_other_scale(encoder: RecordingEncoder, values: NDArray[Any], name: str) -> None:
    """Raise for a converter's counts where training had shares of its full scale, and for sound the other way round."""
    peak = np.abs(values).max()
    is_far_over = peak > PLAINLY_COUNTS or (peak > _FAR_OVER_FULL_SCALE and not (values % 1).any())
    if is_far_over and set(encoder.sample_scales) == {SOUND_SCALE} and not any(encoder.sample_offsets):
        raise ValueError(
            f"{name} holds numbers up to {peak:g}, but the values in training lay between -1 and 1; pass samples as "
            "int16, or divide them by their full scale"
        )
    if encoder.features and encoder.sample_scale >= 1 and peak <= 1 and (values % 1).any():
        raise ValueError(
            f"{name} lies between -1 and 1, but the values in training were counts; pass samples as int16, or multiply "
            f"them by {encoder.sample_scale * FULL_SCALE:,.0f}"
        )


def device_samples(encoder: RecordingEncoder, values: NDArray[Any]) -> NDArray[np.int16]:
    """The values as the int16 samples that a device is given: rounded, and clipped to their range."""
    samples = (values - np.array(encoder.sample_offsets)) / np.array(encoder.sample_scales)
    return np.asarray(np.clip(np.rint(samples), -FULL_SCALE, FULL_SCALE - 1), np.int16)


def frames_of(encoder: RecordingEncoder, values: NDArray[Any]) -> NDArray[np.float32]:
    """What overlapping windows share: (frames, bands) in decibels, or else the standardised (time, channels)."""
    return decibels_of(encoder, values) if encoder.features else standardised(encoder, values)


def decibels_of(encoder: RecordingEncoder, values: NDArray[Any]) -> NDArray[np.float32]:
    """The frames that the recording's whole windows hold."""
    assert encoder.features is not None
    frames = decibels(encoder.features, values[:, 0] / (FULL_SCALE * encoder.sample_scale))
    return frames[: (window_count(encoder, len(values)) - 1) * frame_stride(encoder) + encoder.input_shape[0]]


def standardised(encoder: RecordingEncoder, values: NDArray[Any]) -> NDArray[np.float32]:
    """Values of (time, channels) as inputs. NaN stands for padding, and gives 0."""
    inputs = np.empty(values.shape, np.float32)
    for steps in row_chunks(values.shape):
        inputs[steps] = np.nan_to_num((values[steps] - np.array(encoder.means)) / np.array(encoder.scales))
    return inputs


def window_count(encoder: RecordingEncoder, steps: int) -> int:
    """How many whole windows lie in so many time steps."""
    return max(0, (steps - encoder.window) // encoder.stride + 1)


def frame_stride(encoder: RecordingEncoder) -> int:
    """The stride, counted in frames. Without features, a frame is a time step."""
    return encoder.stride // hop_steps(encoder.features) if encoder.features else encoder.stride


def windows_of(encoder: RecordingEncoder, frames: NDArray[Any]) -> NDArray[Any]:
    """A view of one recording's frames as `(windows, *input_shape)`."""
    return sliding_window_view(frames, encoder.input_shape)[:: frame_stride(encoder), 0]


def finished(encoder: RecordingEncoder, windows: NDArray[np.float32]) -> NDArray[np.float32]:
    """Windows of frames as a network's inputs, in an array that can be written to."""
    if encoder.features is None:
        return np.require(windows, requirements=("C", "W"))
    values = levelled(windows) if encoder.features.level else windows
    return np.ascontiguousarray((values - np.array(encoder.means, np.float32)) / np.array(encoder.scales, np.float32))


def are_silent(encoder: RecordingEncoder, windows: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Which windows of frames are too quiet to have a label."""
    if encoder.silence_db is None:
        return np.zeros(len(windows), bool)
    return np.asarray(windows.max(axis=(1, 2)) < encoder.silence_db)


def recording_encoder_to_json(encoder: RecordingEncoder) -> dict[str, Any]:
    saved = dataclasses.asdict(encoder)
    return {name: list(value) if isinstance(value, tuple) else value for name, value in saved.items()}


def recording_encoder_from_json(saved: Any) -> RecordingEncoder:
    """Undo `recording_encoder_to_json`, refusing anything that it could not have written."""
    try:
        features = saved["features"]
        silence_db = saved["silence_db"]
        columns = saved["columns"]
        return RecordingEncoder(
            window=saved["window"],
            stride=saved["stride"],
            features=None if features is None else LogMel(**features),
            means=tuple(real_number("each mean", mean) for mean in saved["means"]),
            scales=tuple(real_number("each scale", scale, above=0) for scale in saved["scales"]),
            sample_scales=tuple(real_number("each sample scale", it, above=0) for it in saved["sample_scales"]),
            sample_offsets=tuple(real_number("each sample offset", it) for it in saved["sample_offsets"]),
            silence_db=None if silence_db is None else real_number("silence_db", silence_db),
            columns=None if columns is None else tuple(map(str, columns)),
        )
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"an encoder of recordings is not valid ({error}): {saved!r:.80}") from None
