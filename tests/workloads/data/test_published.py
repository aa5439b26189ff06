import gzip
import hashlib
import http.server
import pickle
import shutil
import socket
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.published_files import mnist_files, write_cifar
from workloads.data import files
from workloads.data.cifar import Cifar10, Cifar100
from workloads.data.digits import Digits
from workloads.data.mnist import FashionMnist, Mnist
from workloads.source import DataError

DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def write_mnist(directory, read_pixel_value, rename=str, pack=bytes):
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in mnist_files(read_pixel_value).items():
        (directory / rename(name)).write_bytes(pack(content))
    return directory


write_gzipped = partial(write_mnist, rename="{}.gz".format, pack=gzip.compress)


def read_pixel_value(source):
    (images, labels), _ = source.read_splits()
    assert labels.tolist() == [*range(10)] * 2
    return images.max()


def load(source):
    return source.load(source.describe({}), torch.device("cpu"))


def create_archive(directory, form, name="all"):
    archive = shutil.make_archive(directory.parent / name, form, directory)
    shutil.rmtree(directory)
    return archive


@pytest.mark.parametrize("write", [write_mnist, write_gzipped])
@pytest.mark.parametrize("form", [None, "zip", "gztar", "tar"])
def test_sets_with_the_same_file_names_are_distinguished(tmp_path, write, form):
    for number, name in enumerate(["FashionMNIST", "KMNIST", "MNIST"]):
        write(tmp_path / "root" / name / "raw", number)
    for path in map(
        str, [tmp_path, create_archive(tmp_path / "root", form) if form else tmp_path / "root"]
    ):
        assert read_pixel_value(FashionMnist(path=path)) == 0
        assert read_pixel_value(Mnist(path=path)) == 2


def test_another_sets_files_are_not_taken_for_the_missing_one(tmp_path):
    write_mnist(tmp_path / "MNIST" / "raw", 1)
    with pytest.raises(DataError, match="holds no complete fashion_mnist: it needs train-images"):
        FashionMnist(path=str(tmp_path)).read_splits()


def test_the_path_may_name_one_of_the_files(tmp_path):
    write_gzipped(tmp_path, 7)
    assert read_pixel_value(Mnist(path=str(tmp_path / "train-images-idx3-ubyte.gz"))) == 7


def test_names_as_windows_unpacks_them_are_found(tmp_path):
    write_mnist(tmp_path, 7, rename=lambda name: name.replace("-idx", ".idx").upper())
    assert read_pixel_value(Mnist(path=str(tmp_path))) == 7


def test_a_damaged_archive_matters_only_if_the_set_is_nowhere_else(tmp_path):
    (tmp_path / "a.zip").write_bytes(b"not a zip")
    with pytest.raises(DataError, match=r"a\.zip can't be read"):
        Mnist(path=str(tmp_path)).read_splits()
    create_archive(write_mnist(tmp_path / "set", 3), "zip", "b")
    assert read_pixel_value(Mnist(path=str(tmp_path))) == 3


@pytest.mark.parametrize("write", [write_mnist, write_gzipped])
def test_a_file_that_is_truncated_is_named(tmp_path, write):
    file = next(write(tmp_path, 1).glob("t10k-images*"))
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(DataError, match="t10k-images-idx3-ubyte"):
        Mnist(path=str(tmp_path)).read_splits()


def test_labels_of_another_length_are_refused(tmp_path):
    name = "train-labels-idx1-ubyte"
    (write_mnist(tmp_path, 1) / name).write_bytes(mnist_files(1, count=30)[name])
    with pytest.raises(DataError, match="for 30 labels"):
        load(Mnist(path=str(tmp_path), validation=0.2))


def test_a_file_past_the_size_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1000)
    with pytest.raises(DataError, match="more than 1,000 bytes"):
        Mnist(path=str(write_gzipped(tmp_path, 1))).read_splits()


@pytest.mark.skipif(not DEBIAN.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_debians_fashion_mnist_is_found_and_standardised():
    data = load(FashionMnist())
    assert data.public
    assert np.bincount(data.train.labels).tolist() == [6000] * 10
    assert data.test.labels[:5].tolist() == [9, 2, 1, 1, 6]
    inputs, _ = next(data.train.iterate_batches(torch.arange(5000), 5000))
    assert (inputs.mean(), inputs.std()) == pytest.approx((0, 1), abs=0.02)


def test_digits_are_standardised_and_validation_does_not_use_the_test_set():
    data, validation_data = load(Digits()), load(Digits(validation=0.1))
    assert (len(data.train), len(data.test)) == (1437, 360)
    assert (len(validation_data.train), len(validation_data.test)) == (1293, 144)
    inputs, _ = next(data.train.iterate_batches(torch.arange(1437), 1437))
    assert (inputs.mean(), inputs.std()) == pytest.approx((0, 1), abs=0.01)


@pytest.mark.parametrize("kind, classes", [(Cifar10, 10), (Cifar100, 100)])
@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("form", [None, "gztar"])
def test_cifar_is_read_in_both_forms(tmp_path, kind, classes, binary, form):
    expected = write_cifar(tmp_path / "root", classes, binary=binary, per_file=30)
    path = create_archive(tmp_path / "root", form) if form else tmp_path
    np.testing.assert_equal(kind(path=str(path)).read_splits(), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("protocol", [None, 2, 4, 5])
def test_cifar_gives_what_unpickling_gives_also_when_python_3_saved_it(tmp_path, protocol):
    write_cifar(tmp_path, 100, per_file=1100)
    file = tmp_path / "cifar-100-python" / "test"
    batch = pickle.loads(file.read_bytes(), encoding="bytes")
    if protocol:
        file.write_bytes(pickle.dumps(batch, protocol))
    _, (images, labels) = Cifar100(path=str(tmp_path)).read_splits()
    assert labels.tolist() == batch[b"fine_labels"]
    assert images.tobytes() == batch[b"data"].tobytes()


def test_a_pickle_that_would_run_code_is_refused_and_never_run(tmp_path):
    write_cifar(tmp_path)
    payload = f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode()
    (tmp_path / "cifar-10-batches-py" / "test_batch").write_bytes(payload)
    with pytest.raises(DataError, match="test_batch is not a CIFAR batch"):
        Cifar10(path=str(tmp_path)).read_splits()
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A loopback server that replaces MNIST's, and the directory that it serves."""
    from torchvision.datasets import MNIST

    served_directory = write_gzipped(tmp_path / "served", 5)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=served_directory)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        checksums = [
            (f.name, hashlib.md5(f.read_bytes()).hexdigest())
            for f in sorted(served_directory.iterdir())
        ]
        monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        monkeypatch.setattr(MNIST, "resources", checksums)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield served_directory
        server.shutdown()


def test_a_download_shows_progress_and_happens_once(mirror, capsys):
    assert read_pixel_value(Mnist()) == 5
    assert "100%" in capsys.readouterr().err.replace(".0%", "%")
    shutil.rmtree(mirror)
    assert read_pixel_value(Mnist()) == 5


@pytest.mark.parametrize("corrupt", [Path.unlink, lambda file: file.write_bytes(b"a login page")])
def test_a_failed_download_says_where_to_put_the_files_and_keeps_no_bad_one(mirror, corrupt):
    file, cache = mirror / "train-labels-idx1-ubyte.gz", files.get_cache_directory("mnist")
    content = file.read_bytes()
    corrupt(file)
    with pytest.raises(DataError, match=f"can't be downloaded .*{file.name} in {cache}"):
        Mnist().read_splits()
    assert len(list(cache.iterdir())) == 3
    file.write_bytes(content)
    assert read_pixel_value(Mnist()) == 5


def test_a_mirror_that_never_replies_times_out_and_the_next_is_used(mirror, monkeypatch):
    from torchvision.datasets import MNIST

    for name in sorted(path.name for path in mirror.iterdir())[1:]:
        files.get_cache_directory("mnist").mkdir(parents=True, exist_ok=True)
        shutil.copy(mirror / name, files.get_cache_directory("mnist"))
    monkeypatch.setattr(files, "_DOWNLOAD_TIMEOUT_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        silent_url = f"http://127.0.0.1:{silent_server.getsockname()[1]}/"
        monkeypatch.setattr(MNIST, "mirrors", [silent_url, *MNIST.mirrors])
        assert read_pixel_value(Mnist()) == 5
