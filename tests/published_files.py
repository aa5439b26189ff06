"""Small files in the real formats of CIFAR and MNIST."""

import struct

import numpy as np


def python2_pickle(value):
    """The bytes that Python 2's cPickle writes at protocol 2, where a `str` holds bytes."""
    puts = iter(range(1, 1 << 30))

    def put():
        slot = next(puts)
        return b"q" + bytes([slot]) if slot < 256 else b"r" + struct.pack("<I", slot)

    def dump(item):
        if isinstance(item, bytes):
            head = b"U" + bytes([len(item)]) if len(item) < 256 else b"T" + _int32(len(item))
            return head + item + put()
        if isinstance(item, int):
            if 0 <= item < 256:
                return b"K" + bytes([item])
            return b"M" + struct.pack("<H", item) if 0 <= item < 65536 else b"J" + _int32(item)
        if isinstance(item, list):
            runs = (item[start : start + 1000] for start in range(0, len(item), 1000))
            return b"]" + put() + b"".join(b"(" + b"".join(map(dump, r)) + b"e" for r in runs)
        if isinstance(item, dict):
            start = b"}" + put() + b"("
            return start + b"".join(dump(k) + dump(v) for k, v in item.items()) + b"u"
        return b"".join(
            [
                b"cnumpy.core.multiarray\n_reconstruct\n" + put() + b"cnumpy\nndarray\n" + put(),
                b"K\x00\x85U\x01b\x87R" + put() + b"(K\x01" + b"".join(map(dump, item.shape)),
                b"\x86cnumpy\ndtype\n" + put() + b"U\x02u1K\x00K\x01\x87R" + put(),
                b"(K\x03U\x01|NNN" + dump(-1) + dump(-1) + b"K\x00tb\x89",
                dump(item.tobytes()) + b"tb",
            ]
        )

    return b"\x80\x02" + dump(value) + b"."


def _int32(number):
    return struct.pack("<i", number)


def write_cifar(root, classes=10, *, binary=False, per_file=20):
    """Writes CIFAR-10's six files or CIFAR-100's two under `root`. Brightness shows the class.

    Returns the training and the test set, each as (images, labels).
    """
    rng = np.random.default_rng(0)
    if classes == 10:
        directory = root / ("cifar-10-batches-bin" if binary else "cifar-10-batches-py")
        names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    else:
        directory = root / ("cifar-100-binary" if binary else "cifar-100-python")
        names = ["train", "test"]
    directory.mkdir(parents=True)
    written = []
    for name in names:
        labels = rng.permutation(np.arange(per_file) % classes)
        noise = rng.integers(0, 55, (per_file, 3072))
        pixels = (noise + labels[:, None] * 200 // classes).astype(np.uint8)
        written.append((pixels.reshape(-1, 3, 32, 32), labels))
        if binary:
            columns = [labels] if classes == 10 else [labels // 5, labels]
            rows = np.column_stack([*columns, pixels]).astype(np.uint8)
            (directory / f"{name}.bin").write_bytes(rows.tobytes())
            continue
        batch = {b"batch_label": b"training batch 1 of 5"}
        if classes == 10:
            batch[b"labels"] = labels.tolist()
        else:
            batch |= {b"fine_labels": labels.tolist(), b"coarse_labels": (labels // 5).tolist()}
        batch |= {b"data": pixels, b"filenames": [b"image_%d.png" % n for n in range(per_file)]}
        (directory / name).write_bytes(python2_pickle(batch))
    *train, test = written
    return tuple(map(np.concatenate, zip(*train, strict=True))), test


def mnist_files(shade, count=20):
    """Each IDX file's name and bytes. Every pixel is `shade`."""
    images = struct.pack(">4I", 0x803, count, 28, 28) + bytes([shade]) * (count * 784)
    labels = struct.pack(">2I", 0x801, count) + bytes(n % 10 for n in range(count))
    return {
        f"{split}-{kind}-ubyte": content
        for split in ("train", "t10k")
        for kind, content in (("images-idx3", images), ("labels-idx1", labels))
    }
