"""The package's command downloads hub names, here from a stand-in for the hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlparse

import pytest
from kbit._hub import wanted_files

MODEL = Path(__file__).parents[1] / "data/checkpoints/bf16"
FILES = {path.name: path.read_bytes() for path in MODEL.iterdir()} | {"pytorch_model.bin": b"x"}
COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves org/open, lists org/gated without serving it, and knows nothing else."""

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        path = urlparse(self.path).path
        if "org/open" not in path and "org/gated" not in path:
            self.answer(404, X_Error_Code="RepoNotFound")
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": k, "size": len(v), "oid": "0"} for k, v in FILES.items()
            ]
            self.answer(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in FILES]
            self.answer(200, json.dumps({"id": "", "sha": COMMIT, "siblings": siblings}).encode())
        elif "org/gated" in path:
            self.answer(401, X_Error_Code="GatedRepo")
        else:
            data = FILES[path.rpartition("/")[2]]
            self.answer(200, data, X_Repo_Commit=COMMIT, ETag=hashlib.sha256(data).hexdigest())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def quantize(python, hub, tmp_path):
    variables = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf/hub")}
    variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "127.0.0.1"}
    variables |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}

    def run(name, *options, status=0):
        command = ["-m", "kbit", "quantize", "--type", "fp4", name, tmp_path / "out", *options]
        result = python(*command, status=status, **variables)
        assert (tmp_path / "out").exists() or status
        assert "Traceback" not in result.stderr
        return result

    return run


def test_a_download_and_then_no_network(quantize, hub, tmp_path):
    report = json.loads(quantize("org/open", "--json").stdout)
    assert (report["format"], report["module_count"], report["left_out"]) == ("fp4", 7, [])
    hub.shutdown()
    hub.server_close()
    cached = quantize("org/open", "--force")
    assert "using the cached org/open" in cached.stderr and "compare org/open " in cached.stdout
    assert "Check the network" in quantize("org/other", "--force", status=1).stderr


@pytest.mark.parametrize(("name", "remedy"), [("absent", "spelling"), ("gated", "ask for access")])
def test_a_refusal_has_its_remedy(quantize, tmp_path, name, remedy):
    assert remedy in quantize(f"org/{name}", status=1).stderr
    assert {path.name for path in tmp_path.iterdir()} <= {"hf"}


def test_one_copy_of_the_weights_is_wanted():
    model = ["config.json", "model-1-of-2.safetensors", "templates/a.jinja"]
    spare = ["consolidated.safetensors", "q4.gguf", "original/a.pth", "original/params.json"]
    assert wanted_files(model + spare) == model
    pipeline = ["model_index.json", "vae/w.safetensors", "unet/w.fp16.safetensors"]
    spare = ["whole.safetensors", "vae/w.fp16.safetensors", "vae/w.bin"]
    assert wanted_files(pipeline + spare) == pipeline
