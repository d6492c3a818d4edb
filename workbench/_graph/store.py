"""Parameter stores: the arrays of one layer, by role."""

import enum
import numbers
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from workbench._checks import real_number, whole_number
from workbench._forking import Lock

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Bools = NDArray[np.bool_]
Ints = NDArray[np.int64]

_FIRST_USER_KEY = 100
_INITIAL_RANGE = 0.1


class Buffer(enum.IntEnum):
    """The role of an array in a `ParamStore`. Batch norm's scale and shift are its `WEIGHTS` and `BIAS`."""

    WEIGHTS = 0
    WEIGHTS_GRAD = 1
    OUTPUT = 2
    BIAS = 3
    NEURON_GRAD = 4
    BIAS_GRAD = 5
    MASK = 6
    RUNNING_MEAN = 7
    RUNNING_VAR = 8


GRADIENT_OF = {Buffer.WEIGHTS: Buffer.WEIGHTS_GRAD, Buffer.BIAS: Buffer.BIAS_GRAD}


@dataclass(eq=False)
class _Slot:
    """A reference to an array. Shared stores hold the same slot, so an array replaced in one shows in all."""

    array: NDArray[Any]


_id_lock = Lock()
_last_id = 0


def _new_id() -> int:
    global _last_id
    with _id_lock:
        _last_id += 1
        return _last_id


def _checked_key(key: object) -> int:
    if isinstance(key, Buffer):
        return key
    if isinstance(key, bool) or not isinstance(key, numbers.Integral):
        raise TypeError(f"key ({key!r}) must be a Buffer, or an integer from {_FIRST_USER_KEY} up")
    number = int(key)
    if number >= _FIRST_USER_KEY:
        return number
    if not 0 <= number < len(Buffer):
        raise ValueError(f"key ({number}) must be a Buffer, or an integer from {_FIRST_USER_KEY} up")
    return Buffer(number)


def _key_name(key: object) -> str:
    return key.name if isinstance(key, Buffer) else repr(key)


class ParamStore(MutableMapping[int, NDArray[Any]]):
    """A mutable mapping from `Buffer` (or an integer from 100 up, for your own buffers) to NumPy arrays.

    >>> store = ParamStore.dense(3, 2, bias=0.5)
    >>> store.get_2d(Buffer.WEIGHTS).shape, store[Buffer.BIAS].tolist()
    ((3, 2), [0.5, 0.5, 0.5])
    """

    def __init__(self) -> None:
        self._id = _new_id()
        self._slots: dict[int, _Slot] = {}

    @property
    def id(self) -> int:
        """A number that is unique in the process; `share` and `copy` keep it."""
        return self._id

    @classmethod
    def output_only(cls, size: int) -> "ParamStore":
        """A store with only an `OUTPUT`, of shape (1, size)."""
        store = cls()
        store[Buffer.OUTPUT] = np.zeros((1, whole_number("size", size, minimum=1)), np.float32)
        return store

    @classmethod
    def dense(
        cls,
        size: int,
        prev_size: int,
        *,
        bias: Literal["random"] | float | None = None,
        rng: np.random.Generator | int | None = None,
    ) -> "ParamStore":
        """The store of a dense layer, with weights (size, prev_size) from U(-0.1, 0.1) and zero gradients."""
        store = cls.output_only(size)
        shape = (size, whole_number("prev_size", prev_size, minimum=1))
        generator = np.random.default_rng(rng)
        store[Buffer.WEIGHTS] = generator.uniform(-_INITIAL_RANGE, _INITIAL_RANGE, shape).astype(np.float32)
        store[Buffer.WEIGHTS_GRAD] = store.zeros_like(Buffer.WEIGHTS)
        store[Buffer.NEURON_GRAD] = store.zeros_like(Buffer.OUTPUT)
        if bias is None:
            return store
        if not isinstance(bias, str):
            store[Buffer.BIAS] = np.full(size, real_number("bias", bias), np.float32)
        elif bias == "random":
            store[Buffer.BIAS] = generator.uniform(-_INITIAL_RANGE, _INITIAL_RANGE, size).astype(np.float32)
        else:
            raise ValueError(f"bias ({bias!r}) must be None, 'random' or a number")
        store[Buffer.BIAS_GRAD] = store.zeros_like(Buffer.BIAS)
        return store

    def __getitem__(self, key: int) -> NDArray[Any]:
        if key not in self._slots:
            present = ", ".join(map(_key_name, self)) or "nothing"
            raise KeyError(f"the store has no buffer {_key_name(key)}; it holds {present}")
        return self._slots[key].array

    def __setitem__(self, key: int, array: NDArray[Any]) -> None:
        key = _checked_key(key)
        if not isinstance(array, np.ndarray):
            raise TypeError(f"buffer {_key_name(key)} must be a NumPy array, not {type(array).__name__}")
        self._slots.setdefault(key, _Slot(array)).array = array

    def __delitem__(self, key: int) -> None:
        del self._slots[key]

    def __contains__(self, key: object) -> bool:
        return key in self._slots

    def __iter__(self) -> Iterator[int]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ParamStore):
            return NotImplemented
        return self.keys() == other.keys() and all(np.array_equal(self[key], other[key]) for key in self)

    def __repr__(self) -> str:
        buffers = "".join(f", {_key_name(key)}={array.shape}" for key, array in self.items())
        return f"<ParamStore {self.id}{buffers}>"

    def get_1d(self, key: int) -> NDArray[Any]:
        """The array, which must have one axis."""
        return self._of_rank(key, 1)

    def get_2d(self, key: int) -> NDArray[Any]:
        """The array, which must have two axes."""
        return self._of_rank(key, 2)

    def _of_rank(self, key: int, rank: int) -> NDArray[Any]:
        array = self[key]
        if array.ndim != rank:
            raise ValueError(f"buffer {_key_name(key)} must be {rank}-dimensional, but has shape {array.shape}")
        return array

    def zeros_like(self, key: int) -> NDArray[Any]:
        """A new zero array shaped like that buffer."""
        return np.zeros_like(self[key])

    def share(self) -> "ParamStore":
        """A new mapping over the same buffers, with the same id."""
        return self._with_slots(dict(self._slots))

    def copy(self) -> "ParamStore":
        """A store with copies of all arrays, and the same id."""
        return self._with_slots({key: _Slot(array.copy()) for key, array in self.items()})

    def _with_slots(self, slots: dict[int, _Slot]) -> "ParamStore":
        store = object.__new__(type(self))
        store._id = self._id
        store._slots = slots
        return store

    def fit_to_batch_size(self, n: int) -> None:
        """Give `OUTPUT` and `NEURON_GRAD` n rows, if they have another number; stores that share them see it."""
        n = whole_number("n", n)
        for key in (Buffer.OUTPUT, Buffer.NEURON_GRAD):
            if key in self and len(self[key]) != n:
                self[key] = self._zero_rows(key, n)

    def prepare_for_inference(self, n: int) -> None:
        """Drop `NEURON_GRAD` and take a private `OUTPUT` of n rows; the weights stay shared."""
        n = whole_number("n", n)
        self._slots.pop(Buffer.NEURON_GRAD, None)
        if Buffer.OUTPUT in self:
            self._slots[Buffer.OUTPUT] = _Slot(self._zero_rows(Buffer.OUTPUT, n))

    def _zero_rows(self, key: int, rows: int) -> NDArray[Any]:
        return np.zeros((rows, *self[key].shape[1:]), self[key].dtype)


Params = dict[str, ParamStore]
"""The store of each node, by its name."""
Key = tuple[str, Buffer]
"""A parameter: its layer's name and its buffer."""
