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
    """The role of an array in a `ParamStore`.

    Attributes:
        WEIGHTS: The layer's weights. For a batch norm they are its scale, and for a `PReLU` its slopes.
        WEIGHTS_GRAD: The gradient of the weights, after `Network.backward`.
        OUTPUT: The layer's output for a batch, after `Network.forward`. Its first axis is the batch.
        BIAS: The layer's bias. For a batch norm it is the shift.
        NEURON_GRAD: The gradient of the output.
        BIAS_GRAD: The gradient of the bias, after `Network.backward`.
        MASK: Booleans in the shape of the weights of a `Dense` or a `Conv`. A weight is pruned where its mask is False,
            and only there.
        RUNNING_MEAN: The mean that a batch norm uses in inference.
        RUNNING_VAR: The variance that a batch norm uses in inference.
    """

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
    """The arrays of one layer, as a mutable mapping from a `Buffer` to a NumPy array.

    `Network.params` has a store for each layer, and `ParamStore()` makes an empty one. For buffers of your own, use
    integers from 100 up as keys. Setting another key, or a value that is not a NumPy array, raises `TypeError` or
    `ValueError`.

    Example:
        >>> store = ParamStore.dense(3, 2, bias=0.5)
        >>> store.get_2d(Buffer.WEIGHTS).shape, store[Buffer.BIAS].tolist()
        ((3, 2), [0.5, 0.5, 0.5])
    """

    def __init__(self) -> None:
        self._id = _new_id()
        self._slots: dict[int, _Slot] = {}

    @property
    def id(self) -> int:
        """The store's number, which is unique in the process, even across threads. `share` and `copy` keep it."""
        return self._id

    @classmethod
    def output_only(cls, size: int) -> "ParamStore":
        """Make a store that has only an `OUTPUT`.

        Args:
            size: The number of outputs.

        Returns:
            A store whose `OUTPUT` is zeros of shape (1, size).

        Raises:
            TypeError: If `size` is not an integer.
            ValueError: If `size` is less than 1.
        """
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
        """Make the store of a dense layer, with weights that are uniformly distributed from -0.1 to 0.1.

        Args:
            size: The number of outputs.
            prev_size: The number of inputs.
            bias: None for no bias, "random" for one that is drawn like the weights, or a number for a constant one.
            rng: A NumPy generator or a seed. None gives other weights on each call.

        Returns:
            A store with `WEIGHTS` of shape (size, prev_size), the `BIAS` if there is one, and their gradients as zeros.
            Its `OUTPUT` and `NEURON_GRAD` are zeros of shape (1, size).

        Raises:
            TypeError: If an argument has the wrong type.
            ValueError: If a size is less than 1, or `bias` is another string.
        """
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
        """Get an array that must have one axis.

        Args:
            key: A `Buffer`, or the integer of your own buffer.

        Returns:
            The array itself, not a copy.

        Raises:
            KeyError: If the store has no such buffer.
            ValueError: If the array has another number of axes.
        """
        return self._of_rank(key, 1)

    def get_2d(self, key: int) -> NDArray[Any]:
        """Get an array that must have two axes.

        Args:
            key: A `Buffer`, or the integer of your own buffer.

        Returns:
            The array itself, not a copy.

        Raises:
            KeyError: If the store has no such buffer.
            ValueError: If the array has another number of axes.
        """
        return self._of_rank(key, 2)

    def _of_rank(self, key: int, rank: int) -> NDArray[Any]:
        array = self[key]
        if array.ndim != rank:
            raise ValueError(f"buffer {_key_name(key)} must be {rank}-dimensional, but has shape {array.shape}")
        return array

    def zeros_like(self, key: int) -> NDArray[Any]:
        """Make an array of zeros like one of the buffers.

        Args:
            key: A `Buffer`, or the integer of your own buffer.

        Returns:
            A new array with that buffer's shape and type.

        Raises:
            KeyError: If the store has no such buffer.
        """
        return np.zeros_like(self[key])

    def share(self) -> "ParamStore":
        """Make a second store over the same buffers.

        An array that is edited or replaced in one store changes in both. Adding or deleting a key changes only one.

        Returns:
            The new store, which has the same `id`.
        """
        return self._with_slots(dict(self._slots))

    def copy(self) -> "ParamStore":
        """Make an independent store with copies of all arrays.

        Returns:
            The new store, which has the same `id`.
        """
        return self._with_slots({key: _Slot(array.copy()) for key, array in self.items()})

    def _with_slots(self, slots: dict[int, _Slot]) -> "ParamStore":
        store = object.__new__(type(self))
        store._id = self._id
        store._slots = slots
        return store

    def fit_to_batch_size(self, n: int) -> None:
        """Replace `OUTPUT` and `NEURON_GRAD` by n rows of zeros, if they have another number of rows.

        Stores that share these buffers see the change.

        Args:
            n: The batch size.

        Raises:
            TypeError: If `n` is not an integer.
            ValueError: If `n` is negative.
        """
        n = whole_number("n", n)
        for key in (Buffer.OUTPUT, Buffer.NEURON_GRAD):
            if key in self and len(self[key]) != n:
                self[key] = self._zero_rows(key, n)

    def prepare_for_inference(self, n: int) -> None:
        """Remove `NEURON_GRAD`, and give this store an `OUTPUT` of n rows that no other store shares.

        The weights stay shared.

        Args:
            n: The batch size.

        Raises:
            TypeError: If `n` is not an integer.
            ValueError: If `n` is negative.
        """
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
