import gzip
import hashlib
import http.server
import threading

import numpy as np
import pooch
import pytest

import workbench as wb
from workbench._data import fashion

needs_full_set = pytest.mark.skipif(
    not fashion.DEBIAN_DIRECTORY.is_dir(), reason="needs Debian's dataset-fashion-mnist"
)


def test_fashion_sample_is_balanced():
    data = wb.datasets.fashion_mnist()
    assert data.train[0].dtype == np.uint8
    assert np.bincount(data.train[1]).tolist() == [1200] * 10
    assert np.bincount(data.validation[1]).tolist() == [300] * 10
    assert data.test is None


@pytest.mark.slow
@needs_full_set
@pytest.mark.usefixtures("server")
def test_fashion_sample_is_drawn_from_the_same_parts_of_the_full_set():
    sample, full = wb.datasets.fashion_mnist(), wb.datasets.fashion_mnist(full=True)
    assert [len(part[1]) for part in (full.train, full.validation, full.test)] == [55_000, 5_000, 10_000]
    assert full.train[1][:5].tolist() == [9, 0, 0, 3, 0]
    for small, large in (sample.train, full.train), (sample.validation, full.validation):
        known = {(image.tobytes(), label) for image, label in zip(*large, strict=True)}
        assert all((image.tobytes(), label) in known for image, label in zip(*small, strict=True))


def test_vowels_have_the_published_counts_with_time_before_channels():
    data = wb.datasets.japanese_vowels()
    assert np.bincount(data.train[1])[1:].tolist() == [30] * 9
    assert np.bincount(data.validation[1])[1:].tolist() == [31, 35, 88, 44, 29, 24, 40, 50, 29]
    np.testing.assert_allclose(data.train[0].std(axis=(0, 1)), np.ones(12), atol=1e-4)


def test_breast_cancer_has_the_published_counts():
    data = wb.datasets.breast_cancer()
    labels = np.concatenate([data.train[1], data.validation[1]])
    assert dict(zip(*np.unique(labels, return_counts=True), strict=True)) == {"benign": 357, "malignant": 212}
    radius = data.train[0][:, 0]
    assert radius[data.train[1] == "malignant"].mean() > radius[data.train[1] == "benign"].mean()


def test_synthetic_volumes_hold_the_solids_they_name():
    x, y = wb.datasets.synthetic_volumes().train
    for volume, name in zip(x[:40], y[:40], strict=True):
        short, middle, long = np.sqrt(np.linalg.eigvalsh(np.cov(np.nonzero(volume[..., 0] > 140))))
        assert (long > 1.5 * middle, middle > 1.5 * short) == (name == "rod", name == "ring")


@pytest.mark.slow
@pytest.mark.parametrize("name", wb.datasets.__all__)
def test_source_code_rebuilds_the_set(name):
    data = getattr(wb.datasets, name)()
    assert eval(data._source_code, {"wb": wb})._fingerprint == data._fingerprint


def test_directory_without_full_is_refused(tmp_path):
    with pytest.raises(ValueError, match="full=True"):
        wb.datasets.fashion_mnist(directory=tmp_path)


IMAGES = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
CONTENT = b"\0\0\x08\x03" + np.array(IMAGES.shape, ">i4").tobytes() + IMAGES.tobytes()


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A server on loopback in place of the real one, and an empty cache in place of the user's."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            body = server.files.get(self.path.lstrip("/"))
            self.send_response(404 if body is None else 200)
            self.end_headers()
            self.wfile.write(body or b"")

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests = {}, []
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(fashion, "BASE_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / name)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def one_small_file(monkeypatch):
    monkeypatch.setattr(
        fashion, "FILES", [fashion.IdxFile("images", IMAGES.shape, hashlib.sha256(CONTENT).hexdigest())]
    )


@pytest.mark.slow
@needs_full_set
def test_the_real_files_download_and_verify(server, tmp_path):
    server.files = {path.name: path.read_bytes() for path in fashion.DEBIAN_DIRECTORY.iterdir()}
    data = wb.datasets.fashion_mnist(full=True, directory=tmp_path / "new")
    assert data.test[1][:5].tolist() == [9, 2, 1, 1, 6]
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == sorted(server.files)


@pytest.mark.usefixtures("one_small_file")
@pytest.mark.parametrize("level", [1, 9])
def test_a_download_is_made_once_however_it_was_compressed(server, level):
    server.files["images.gz"] = gzip.compress(CONTENT, level)
    for _ in range(2):
        np.testing.assert_array_equal(fashion.read_full_set(None)[0], IMAGES)
    assert server.requests == ["/images.gz"]


@pytest.mark.usefixtures("one_small_file")
@pytest.mark.parametrize(
    "body", [None, b"<html>", gzip.compress(CONTENT)[:-12], gzip.compress(CONTENT[:-1] + b"x")], ids=range(4)
)
def test_a_bad_download_leaves_nothing_behind(server, tmp_path, body):
    server.files["images.gz"] = body
    with pytest.raises(OSError, match=r"could not download .*(404|SHA-256).*directory="):
        fashion.read_full_set(tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.usefixtures("one_small_file")
def test_a_users_file_is_verified_and_never_overwritten(server, tmp_path):
    (tmp_path / "images").write_bytes(CONTENT)
    np.testing.assert_array_equal(fashion.read_full_set(tmp_path)[0], IMAGES)
    (tmp_path / "images").write_bytes(b"other")
    with pytest.raises(ValueError, match="images is damaged or is not Fashion-MNIST"):
        fashion.read_full_set(tmp_path)
    assert (tmp_path / "images").read_bytes() == b"other"
    assert server.requests == []
