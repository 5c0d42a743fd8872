"""The command finds hub names in the Hugging Face cache. tests/python covers downloads."""

import pytest
from model_files import load, save_model, small_tensors

COMMIT = "0123456789abcdef0123456789abcdef01234567"
UNSET = dict.fromkeys(["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"], "")


def put_in_cache(cache, name, branch="main"):
    repository = cache / ("models--" + name.replace("/", "--"))
    for folder in ("snapshots", "blobs", "refs/refs/pr"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / branch).write_text(COMMIT)
    snapshot = save_model(repository / "snapshots" / COMMIT, small_tensors())
    for file in list(snapshot.iterdir()):
        file.rename(repository / "blobs" / file.name)
        file.symlink_to(f"../../blobs/{file.name}")
    return snapshot


@pytest.mark.parametrize(
    ("variable", "value", "cache"),
    [
        ("HF_HUB_CACHE", "{}/a", "a"),
        ("HF_HOME", "~/a", "a/hub"),
        ("XDG_CACHE_HOME", "{}/a/", "a/huggingface/hub"),
        ("HF_HOME", "", ".cache/huggingface/hub"),
    ],
)
def test_where_the_cache_is(kbit, tmp_path, variable, value, cache):
    put_in_cache(tmp_path / cache, "org/tiny-1.5B")
    env = UNSET | {"HOME": tmp_path, variable: value.format(tmp_path)}
    result = kbit("quantize", "org/tiny-1.5B", "out", env=env, cwd=tmp_path)
    assert "python -m kbit compare org/tiny-1.5B out" in result.stdout
    assert small_tensors().keys() < load(tmp_path / "out").keys()
    report = kbit.json("inspect", "out", "--against", "org/tiny-1.5B", env=env, cwd=tmp_path)
    assert 0 < report["relative_error"] < 0.2


@pytest.fixture
def inspect(kbit, tmp_path):
    env = {"HF_HUB_CACHE": tmp_path / "hub"}
    return lambda name, status=0: kbit("inspect", name, env=env, cwd=tmp_path, status=status)


def test_revisions_and_names_without_an_owner(inspect, tmp_path):
    put_in_cache(tmp_path / "hub", "tiny", branch="refs/pr/3")
    inspect("tiny@refs/pr/3")
    inspect(f"tiny@{COMMIT}")
    assert "hf download tiny --revision v2" in inspect("tiny@v2", status=1).stderr
    assert "hf download" not in inspect(f"tiny@../snapshots/{COMMIT}", status=1).stderr


def test_a_path_comes_first(inspect, tmp_path):
    put_in_cache(tmp_path / "hub", "tiny")
    (tmp_path / "tiny").mkdir()
    assert "tiny holds no model.safetensors" in inspect("tiny", status=1).stderr


def test_a_model_that_is_not_all_there(inspect, tmp_path):
    (put_in_cache(tmp_path / "hub", "org/tiny") / "model.safetensors").unlink()
    assert "hf download org/tiny" in inspect("org/tiny", status=1).stderr
    assert "hf download org/other" in inspect("org/other", status=1).stderr
    for path in ("./org/other", "a/b/c", "model.safetensors"):
        assert "hf download" not in inspect(path, status=1).stderr
