import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tpu_perf.api import UserError
from tpu_perf.data.source import find_files

CONTENTS = {"npz/tile/xla/valid/a.npz": b"a" * 30_000, "../../b.npz": b"b" * 30_000}


class Archives(BaseHTTPRequestHandler):
    def do_HEAD(self):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        found = self.path == "/npz_tile_xla_valid.tar"
        self.send_response((206 if start else 200) if found else 404)
        self.send_header("Content-Length", str(len(self.server.archive) - start))
        self.end_headers()
        return start

    def do_GET(self):
        start = self.do_HEAD()
        self.server.starts.append(start)
        self.wfile.write(self.server.archive[start : self.server.cut_at])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, data in CONTENTS.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    with HTTPServer(("127.0.0.1", 0), Archives) as server:
        server.archive, server.cut_at, server.starts = buffer.getvalue(), None, []
        monkeypatch.setenv("TPUGRAPHS_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("RUNKIT_CACHE", str(tmp_path))
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def fetch():
    return [path.read_bytes() for path in find_files(None, "tile:xla", ["valid"])[0]]


def test_says_the_size_and_downloads_once(server, capsys):
    assert fetch() == fetch() == list(CONTENTS.values())
    assert server.starts == [0]
    assert "downloading 71.7kB of tile:xla" in capsys.readouterr().err


def test_a_cut_download_is_refused_then_resumed(server):
    server.cut_at = 40_000
    with pytest.raises(UserError, match="run again to resume"):
        fetch()
    server.cut_at = None
    assert fetch() == list(CONTENTS.values())
    assert server.starts == [0, 40_000]


def test_a_damaged_archive_is_fetched_again(server):
    whole, server.archive = server.archive, server.archive[:40_000]
    with pytest.raises(UserError, match="could not download"):
        fetch()
    server.archive = whole
    assert fetch() == list(CONTENTS.values())


def test_a_missing_archive_is_a_clear_error(server):
    with pytest.raises(UserError, match=r"404.*--data"):
        find_files(None, "tile:xla", ["train"])
