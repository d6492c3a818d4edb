import copy
import io
import pickle

import numpy as np
import pytest
import safetensors.numpy

import workbench as wb
from tests.training import cases
from workbench._files import container

FIXTURES = cases.ROOT / "tests" / "files" / "fixtures"
LOADERS = {"run": wb.load_run, "network": wb.load_network}


@pytest.fixture(params=LOADERS)
def kind(request):
    return request.param


@pytest.fixture
def good(kind):
    return (FIXTURES / f"{kind}-v1.safetensors").read_bytes()


@pytest.fixture
def load(kind, tmp_path):
    def load_bytes(content):
        (tmp_path / "file").write_bytes(content)
        return LOADERS[kind](tmp_path / "file")

    return load_bytes


def test_a_file_cut_anywhere_is_called_truncated(good, load):
    for size in [*range(60), *range(60, len(good), 97), len(good) - 1]:
        with pytest.raises(ValueError, match="file is truncated"):
            load(good[:size])


@pytest.mark.slow
def test_a_flipped_bit_anywhere_is_noticed(good, load):
    name_end, header_end = good.index(b"workbench") + 9, 8 + int.from_bytes(good[:8], "little")
    for place in [*range(80), *range(80, len(good), 13)]:
        damaged = bytearray(good)
        damaged[place] ^= 1 << place % 8
        # A damaged length or version looks just like a cut or newer file, and a damaged name like another program's.
        also = "|truncated|newer" * (place < header_end) + "|not a pruning-workbench file" * (place < name_end)
        with pytest.raises(ValueError, match=f"is corrupted{also}"):
            load(damaged)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b + b"\n", lambda b: b.replace(b"\n", b"\r\n"), lambda b: b[:-512] + bytes(512), lambda b: b"\xef" + b],
    ids=["appended to", "copied as text", "zeroed block", "shifted"],
)
def test_other_damage_is_called_corruption(good, load, damage):
    with pytest.raises(ValueError, match="file is corrupted"):
        load(damage(good))


def test_a_newer_file_asks_for_an_upgrade(good, load):
    with pytest.raises(ValueError, match=r"newer release .* version 4; this release reads up to version 3"):
        load(good.replace(rb"\"version\":1", rb"\"version\":4"))


def archive():
    np.savez(buffer := io.BytesIO(), x=np.ones(3))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "looks_like"),
    [
        (b"a,b\n1,2\n", "$"),
        (b"hello", "$"),
        (bytes(5000), "$"),
        (archive(), ".* a zip archive"),
        (safetensors.numpy.save({"w": np.ones(3)}), ".* another program's safetensors"),
        (b"version https://git-lfs.github.com/spec/v1\n", ".* Git LFS"),
    ],
    ids=["csv", "word", "zeros", "npz", "safetensors", "lfs"],
)
def test_a_foreign_file_is_called_so(load, content, looks_like):
    with pytest.raises(ValueError, match=f"is not a pruning-workbench file{looks_like}"):
        load(content)


def test_a_pickle_is_never_run(load, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    with pytest.raises(ValueError, match="looks like a pickle"):
        load(pickle.dumps(MakesFolder()))
    assert not (tmp_path / "ran").exists()


def test_the_wrong_loader_names_the_right_one(tmp_path):
    with pytest.raises(ValueError, match=r"holds a run, not a network; use load_run\(path\).network"):
        wb.load_network(FIXTURES / "run-v1.safetensors")
    with pytest.raises(ValueError, match="holds a network, not a run; use load_network"):
        wb.load_run(FIXTURES / "network-v1.safetensors")
    with pytest.raises(FileNotFoundError):
        wb.load_run(tmp_path / "missing")
    with pytest.raises(TypeError, match=r"path \(3\)"):
        wb.load_network(3)


@pytest.fixture
def parts(kind):
    """To be altered and written again with a right checksum, as a faulty writer would."""
    return container.read(FIXTURES / f"{kind}-v1.safetensors", kind)


@pytest.mark.slow
def test_every_array_is_checked_for_size_and_type(kind, load, parts):
    contents, arrays = parts
    for name, array in arrays.items():
        for wrong in (array.ravel()[:-1], np.append(array, array.flat[:1]), array.astype(np.int16)):
            with pytest.raises(ValueError, match="is corrupted"):
                load(container.serialized(kind, contents, arrays | {name: wrong}, version=1))


def test_positions_past_the_end_of_a_layer_are_refused(kind, load, parts):
    contents, arrays = parts
    name = next(name for name in arrays if name.endswith("mask_gaps"))
    with pytest.raises(ValueError, match=r"positions in array .* do not fit"):
        load(container.serialized(kind, contents, arrays | {name: np.full_like(arrays[name], 254)}, version=1))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"type": "eval"}, r"type \('eval'\) must be one of"), ({"channels": 10**12}, ""), ({"stride": 0}, "stride")],
)
def test_an_impossible_layer_is_refused(kind, load, parts, change, message):
    contents, arrays = parts
    contents.get("experiment", contents)["model"]["layers"][0] |= change
    with pytest.raises(ValueError, match=f"is corrupted: .*{message}"):
        load(container.serialized(kind, contents, arrays, version=1))


def places(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key)
            yield from places(item, (*path, key))


@pytest.mark.slow
def test_nonsense_in_any_field_is_refused_or_harmless(kind, load, parts):
    contents, arrays = parts
    refusals = []
    for *parents, last in places(contents):
        for nonsense in (None, -1, "x", [[]], 10**30):
            altered = holder = copy.deepcopy(contents)
            for key in parents:
                holder = holder[key]
            holder[last] = nonsense
            try:
                loaded = load(container.serialized(kind, altered, arrays, version=1))
            except ValueError as error:
                refusals.append(str(error))
            else:
                assert len(cases.result(loaded) if kind == "run" else cases.bits(loaded)) > 0
    assert len(refusals) > 100
    assert [message for message in refusals if "is corrupted" not in message] == []
