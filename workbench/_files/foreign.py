"""Recognises other tools' model files, and says how to bring each in."""

from pathlib import Path

_KERAS_SUFFIXES = (".h5", ".hdf5", ".keras")
_HDF5 = b"\x89HDF\r\n\x1a\n"


def is_tflite(start: bytes) -> bool:
    """Whether a file that starts with these bytes is a TensorFlow Lite model."""
    return start[4:8] == b"TFL3"


def keras_advice(path: Path) -> str | None:
    """For a Keras file or a SavedModel folder, what it is and the lines that convert it. Otherwise None."""
    if (path / "saved_model.pb").is_file():
        kind = "a TensorFlow SavedModel"
        source = f"from_saved_model({str(path)!r})"
    elif path.is_file() and (path.suffix.lower() in _KERAS_SUFFIXES or start_of(path) == _HDF5):
        kind = "a Keras file"
        source = f"from_keras_model(tf.keras.models.load_model({str(path)!r}, compile=False))"
    else:
        return None
    converted = str(path.with_name(f"{path.stem}.tflite"))
    return (
        f"it is {kind}, which only TensorFlow can read. Where that is installed, run:\n"
        "    import pathlib, tensorflow as tf\n"
        f"    converter = tf.lite.TFLiteConverter.{source}\n"
        f"    pathlib.Path({converted!r}).write_bytes(converter.convert())\n"
        "Then give the .tflite file to wb.interop.from_tflite, or to workbench export"
    )


def advice_on_model(path: Path) -> str | None:
    """For a file of TensorFlow Lite or Keras, what it is and how to bring it in. Otherwise None."""
    if path.is_file() and is_tflite(start_of(path)):
        return "it is a TensorFlow Lite file; open it with wb.interop.from_tflite"
    return keras_advice(path)


def advice_on_onnx(path: Path) -> str | None:
    """For an ONNX file, how to bring it in. The format has no signature, so the file's name decides."""
    return "it is an ONNX file; open it with wb.interop.from_onnx" if path.suffix.lower() == ".onnx" else None


def start_of(path: Path) -> bytes:
    """A file's first 8 bytes, which tell its format."""
    with path.open("rb") as file:
        return file.read(8)
