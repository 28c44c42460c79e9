"""Each command refuses oversized input under a cap on its memory."""

import resource
import struct
import zlib

import numpy as np
import openpyxl
import pytest

from tests.helpers import finished, start

CAP = 1500 << 20


def sparse_gigabytes(path):
    with path.open("wb") as file:
        file.truncate(3 * 10**9)


def many_lines(path):
    path.write_text("essay,score\n" + "a,1\n" * 30_000_000)


def far_cell(path):
    book = openpyxl.Workbook()
    book.active.append(["essay", "score"])
    book.active["XFD1048576"] = 1
    book.save(path)


def many_nodes(path):
    shapes = {"node_feat": (600_000, 140), "node_opcode": 600_000, "edge_index": (1, 2)}
    shapes |= {"config_feat": (1, 24), "config_runtime": 1, "config_runtime_normalizers": 1}
    np.savez_compressed(path, **{name: np.zeros(shape, np.uint8) for name, shape in shapes.items()})


def many_pixels(path):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    size = struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + size) + chunk(b"IDAT"))


@pytest.mark.parametrize(
    ("name", "write", "line"),
    [
        ("a.npz", many_nodes, "tpu_perf.predict --run {run} {file}"),
        ("a.pb", sparse_gigabytes, "tpu_perf.featurize {file} --out {out}.npz"),
        ("a.tsv", sparse_gigabytes, "skipnet lm train --task rte --data {file} --out {out}"),
        ("a.csv", many_lines, "skipnet essays train --data {file} --out {out}"),
        ("a.xlsx", far_cell, "skipnet essays train --data {file} --out {out}"),
        ("a.png", many_pixels, "skipnet vision predict --model {resnet} {file}"),
    ],
)
def test_oversized_input_is_refused(name, write, line, tile_run, resnet_folder, tmp_path):
    write(file := tmp_path / name)
    places = {
        "run": tile_run["run"],
        "resnet": resnet_folder,
        "file": file,
        "out": tmp_path / "out",
    }
    process = start(*(word.format(**places) for word in line.split()))
    resource.prlimit(process.pid, resource.RLIMIT_DATA, (CAP, CAP))
    done = finished(process)
    file.unlink()
    assert done.returncode == 2, done.stderr
    assert str(file) in done.stderr and "limit" in done.stderr
