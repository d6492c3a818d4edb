import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from workbench import Buffer, ParamStore


def test_buffer_numbers_are_fixed():
    names = "WEIGHTS WEIGHTS_GRAD OUTPUT BIAS NEURON_GRAD BIAS_GRAD MASK RUNNING_MEAN RUNNING_VAR"
    assert [Buffer(number).name for number in range(len(Buffer))] == names.split()


def test_is_a_mutable_mapping_with_room_for_users_buffers():
    store, array = ParamStore(), np.ones(2)
    store[100] = store[0] = array
    assert list(store) == [100, Buffer.WEIGHTS]
    assert store.pop(Buffer.WEIGHTS) is array
    assert len(store) == 1
    assert store.get(Buffer.BIAS) is None


@pytest.mark.parametrize(
    ("key", "value", "error", "message"),
    [
        (50, np.ones(1), ValueError, r"key \(50\).*from 100 up"),
        (-1, np.ones(1), ValueError, r"key \(-1\)"),
        ("weights", np.ones(1), TypeError, r"key \('weights'\)"),
        (Buffer.BIAS, [1.0], TypeError, "BIAS must be a NumPy array, not list"),
    ],
)
def test_bad_items_are_refused(key, value, error, message):
    with pytest.raises(error, match=message):
        ParamStore()[key] = value


def test_ids_are_unique_across_threads():
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: ParamStore().id, range(2000)))) == 2000


def test_dense_store():
    store = ParamStore.dense(30, 40, bias="random", rng=np.random.default_rng(0))
    assert {key.name: array.shape for key, array in store.items()} == {
        **dict.fromkeys(["WEIGHTS", "WEIGHTS_GRAD"], (30, 40)),
        **dict.fromkeys(["OUTPUT", "NEURON_GRAD"], (1, 30)),
        **dict.fromkeys(["BIAS", "BIAS_GRAD"], (30,)),
    }
    assert all(array.dtype == np.float32 for array in store.values())
    for key in (Buffer.WEIGHTS, Buffer.BIAS):
        assert -0.1 <= store[key].min() < -0.07 < 0.07 < store[key].max() <= 0.1
    assert not store[Buffer.WEIGHTS_GRAD].any()
    assert store == ParamStore.dense(30, 40, bias="random", rng=np.random.default_rng(0))
    assert store != ParamStore.dense(30, 40, bias="random", rng=np.random.default_rng(1))
    assert Buffer.BIAS not in ParamStore.dense(3, 4)
    assert ParamStore.dense(2, 4, bias=0)[Buffer.BIAS].tolist() == [0, 0]
    with pytest.raises(ValueError, match=r"bias \('ones'\)"):
        ParamStore.dense(2, 4, bias="ones")


def test_typed_getters():
    store = ParamStore.output_only(4)
    assert store.get_2d(Buffer.OUTPUT).shape == store.zeros_like(Buffer.OUTPUT).shape == (1, 4)
    with pytest.raises(ValueError, match=r"OUTPUT must be 1-dimensional, but has shape \(1, 4\)"):
        store.get_1d(Buffer.OUTPUT)
    with pytest.raises(KeyError, match="no buffer BIAS; it holds OUTPUT"):
        store.get_1d(Buffer.BIAS)


def test_a_resize_shows_in_shared_stores_and_only_happens_when_needed():
    store = ParamStore.dense(3, 2)
    shared = store.share()
    store.fit_to_batch_size(5)
    assert shared.id == store.id
    assert shared[Buffer.OUTPUT].shape == shared[Buffer.NEURON_GRAD].shape == (5, 3)
    output = store[Buffer.OUTPUT]
    shared.fit_to_batch_size(5)
    assert store[Buffer.OUTPUT] is output


def test_inference_takes_a_private_output_and_shares_the_weights():
    store = ParamStore.dense(3, 2)
    shared = store.share()
    shared.prepare_for_inference(7)
    assert Buffer.NEURON_GRAD in store
    assert Buffer.NEURON_GRAD not in shared
    assert (len(store[Buffer.OUTPUT]), len(shared[Buffer.OUTPUT])) == (1, 7)
    assert shared[Buffer.WEIGHTS] is store[Buffer.WEIGHTS]


@pytest.mark.parametrize("duplicate", [ParamStore.copy, copy.deepcopy, lambda store: pickle.loads(pickle.dumps(store))])
def test_copies_are_independent(duplicate):
    store = ParamStore.dense(3, 2, bias=1)
    other = duplicate(store)
    assert (other.id, other) == (store.id, store)
    other[Buffer.BIAS][0] = 9
    assert store[Buffer.BIAS][0] == 1
