import io
import zipfile

import numpy as np
import pytest

import workbench as wb

X = np.arange(60, dtype=np.uint8).reshape(10, 3, 2)
Y = np.array(["a", "b"] * 5)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.npz"


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_gives_what_the_arrays_give(path, save):
    save(path, images=X, labels=Y, more=X[:4], more_labels=Y[:4])
    data = wb.Dataset.from_npz(path, x="images", y="labels", test=("more", "more_labels"), validation=0.4, seed=3)
    assert data._fingerprint == wb.Dataset(X, Y, validation=0.4, seed=3)._fingerprint
    np.testing.assert_array_equal(data.test[0], X[:4])


def test_a_wrong_name_lists_the_arrays(path):
    np.savez(path, images=X, y=Y)
    with pytest.raises(ValueError, match=r"no array is named 'x'.*\['images', 'y'\]"):
        wb.Dataset.from_npz(path)


def test_objects_are_never_unpickled(path):
    np.savez(path, x=X, y=Y.astype(object))
    with pytest.raises(ValueError, match="'y' holds pickled Python objects"):
        wb.Dataset.from_npz(path)


@pytest.mark.parametrize(("shape", "message"), [((10**6, 10**6), "over the limit of 4.00 GiB"), ((99, 99), "shorter")])
def test_a_size_is_judged_from_the_header_alone(path, shape, message):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(ValueError, match=message):
        wb.Dataset.from_npz(path)


def test_damaged_and_other_files_are_named(path, tmp_path):
    np.savez(path, x=X, y=Y)
    whole = path.read_bytes()
    path.write_bytes(whole[:100])
    with pytest.raises(ValueError, match=r"data\.npz is not a \.npz file, or is cut short"):
        wb.Dataset.from_npz(path)
    path.write_bytes(whole.replace(X.tobytes(), X[::-1].tobytes()))
    with pytest.raises(ValueError, match=r"data\.npz is damaged"):
        wb.Dataset.from_npz(path)
    np.save(tmp_path / "x.npy", X)
    with pytest.raises(ValueError, match="mmap_mode"):
        wb.Dataset.from_npz(tmp_path / "x.npy")
    with pytest.raises(ValueError, match="ordinary file"):
        wb.Dataset.from_npz(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        wb.Dataset.from_npz(tmp_path / "absent.npz")
