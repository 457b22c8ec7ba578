"""Unpacks `stored.zip` as if the release had made its files in another folder, on this system.

The release's keys are hashes over absolute paths. The archive holds the text behind each, so they are hashed again
with the new paths. Nothing here may use Shoehorn's own code, or follow a change in it.
"""

import base64
import hashlib
import json
import math
import os
import re
import sqlite3
import time
import zipfile
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np

ARCHIVE = Path(__file__).with_name("stored.zip")
FROZEN_ROOT = "/tmp/frozen"
GIVEN = ("given/", "home/inputs/")
"""The folders of the files that jobs read, whose dates are in their keys."""
GIVEN_NS = 1_700_000_000 * 10**9
KEY = re.compile(r"[0-9a-f]{32}")
TEXT_TOKENS = 151_643


def read_json(name):
    with zipfile.ZipFile(ARCHIVE) as archive:
        return json.loads(archive.read(name))


class Frozen:
    """The unpacked folder. A second copy may share the first one's `given`, which holds the weights."""

    def __init__(self, root, given=None):
        self.root = root.resolve()
        self.given = given or self.root / "given"
        self._keys = {}
        for key, text in read_json("keys.json").items():
            self._keys[key] = hashlib.sha256(self.moved(text).encode()).hexdigest()[:32]
        with zipfile.ZipFile(ARCHIVE) as archive:
            names = [name for name in archive.namelist() if "/" in name and not (given and name.startswith("given/"))]
            for name in names:
                self._unpack(name, archive.read(name))
        self._move_queue(self.root / "home/queue.sqlite")
        # The archive is in the order of writing.
        written = [name for name in names if not name.startswith(GIVEN)]
        now_ns = time.time_ns()
        for number, name in enumerate(written):
            os.utime(self.root / self.moved(name), ns=(now_ns + 1000 * number,) * 2)

    def moved(self, text):
        """JSON, or a file's name, with the paths and keys of the new folder."""

        def path(match):
            first, _, rest = match[2].lstrip("/").partition("/")
            new = (self.given if first == "given" else self.root / first) / rest
            return json.dumps(repr(new) if match[1] else str(new))[1:-1]

        text = KEY.sub(lambda match: self._keys.get(match[0], match[0]), text)
        return re.sub(rf"(PosixPath\(')?{FROZEN_ROOT}([\w./-]*)(?(1)'\))", path, text)

    def json(self, name):
        """One of the release's answers."""
        return json.loads(self.moved(json.dumps(read_json(name))))

    def result(self, folder):
        return json.loads(self.moved((folder / "result.json").read_text("utf-8")))

    def _unpack(self, name, content):
        path = self.root / self.moved(name)
        if name.startswith(GIVEN):
            write_given(path, content)
            return
        # A result must match its media's tags, which stay as they are. In a batch it must match the manifest.
        if path.suffix in (".json", ".jsonl") and (path.name != "result.json" or name.startswith("batch/")):
            content = self.moved(content.decode()).encode()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    def _move_queue(self, path):
        with closing(sqlite3.connect(path)) as database, database:
            database.create_function("moved", 1, lambda text: text and self.moved(text))
            database.execute("UPDATE jobs SET request = moved(request), result = moved(result)")


def outline(path):
    """What the archive keeps of a file that jobs read: of weights only the header, and of a vocabulary nothing."""
    content = path.read_bytes()
    if path.suffix == ".safetensors":
        return content[: 8 + int.from_bytes(content[:8], "little")]
    return b"" if path.suffix == ".tiktoken" else content


def write_given(path, content):
    """From its `outline`."""
    if path.suffix == ".safetensors":
        header = json.loads(content[8:])
        header.pop("__metadata__", None)
        names = sorted(header, key=lambda name: header[name]["data_offsets"])
        tensors = (_values(f"{path.parent.name}/{path.stem}/{name}", header[name]["shape"]) for name in names)
        content += b"".join(tensor.tobytes() for tensor in tensors)
    elif path.suffix == ".tiktoken":
        pieces = (bytes([rank]) if rank < 256 else b"~%x" % rank for rank in range(TEXT_TOKENS))
        content = b"".join(b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(pieces))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    os.utime(path, ns=(GIVEN_NS, GIVEN_NS))


def _values(name, shape):
    """NumPy promises never to change `RandomState`'s numbers."""
    values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    if name.endswith("weight_g"):
        values = 0.4 + 0.1 * values
    elif sum(side > 1 for side in shape) > 1:
        values *= math.sqrt(3 / math.prod(shape[1:]))
    else:
        values = 0.1 * values + ("norm" in name and not name.endswith("bias"))
    return values.astype(np.float16)
