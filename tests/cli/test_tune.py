"""kbit tune and the doctor's word on its profile, on a stand-in GPU with a clock of its own."""

import pytest

PROFILE = "kbit/library-routes-acme-a9-acme-9000-x.txt"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "new" / "cache"


@pytest.fixture
def env(build_dir, tmp_path, cache):
    (tmp_path / "kbit-acme.so").symlink_to(build_dir / "tests/core/plugins/two-routes.so")
    return {"KBIT_PLUGIN_PATH": tmp_path, "KBIT_BACKEND": "acme", "XDG_CACHE_HOME": cache}


def doctors_view(kbit, env):
    plugin = next(p for p in kbit.json("doctor", env=env)["plugins"] if p["name"] == "acme")
    return plugin["devices"][0]["routes"], plugin["warnings"]


def test_the_crossovers_are_found_and_stored(kbit, env, cache):
    report = kbit.json("tune", env=env)
    limits = {(c["op"], c["dtype"], c["kernel"]): c["most_rows"] for c in report["crossovers"]}
    assert limits["matmul4", "bf16", "thin_m"] == 24
    assert limits["matmul4", "f32", "tile_gemm"] == 192
    assert limits["matmul4_backward", "f16", "tile_gemm"] is None
    assert limits["int8_linear", "int8", "thin_m"] == 0

    forward = [t for t in report["timings"] if (t["op"], t["dtype"]) == ("matmul4", "f16")]
    assert [t["rows"] for t in forward] == [8, 16, 32, 64, 128, 256, 512]
    assert forward[-1]["fused_seconds"] == pytest.approx(3 * 512e-6)
    assert forward[-1]["vendor_seconds"] == pytest.approx(3 * 228e-6)

    assert report["profile"] == str(cache / PROFILE)
    assert list((cache / "kbit").iterdir()) == [cache / PROFILE]
    lines = (cache / PROFILE).read_text().splitlines()
    assert "matmul4 f32 tile_gemm 192" in lines and len(lines) == len(limits) + 2


def test_the_table_is_printed(kbit, env, cache):
    rows = [line.split() for line in kbit("tune", env=env).stdout.splitlines()]
    assert ["matmul4", "bf16", "256", "3", "768", "492", "vendor", "tile_gemm"] in rows
    assert rows[-1] == ["Stored", "in", str(cache / PROFILE)]


def test_the_doctor_says_whether_a_profile_is_in_use(kbit, env, cache):
    assert doctors_view(kbit, env) == ({"vendor": "acme_blas", "profile": None}, [])
    assert "the defaults until `kbit tune` is run" in kbit("doctor", env=env).stdout
    assert not cache.exists()

    kbit("tune", env=env)
    profile = cache / PROFILE
    assert doctors_view(kbit, env) == ({"vendor": "acme_blas", "profile": str(profile)}, [])
    assert f"chosen by {profile}" in kbit("doctor", env=env).stdout

    profile.write_text(profile.read_text()[:-9])
    routes, (warning,) = doctors_view(kbit, env)
    assert routes["profile"] is None and f"{profile} is damaged, so it is ignored" in warning


def test_one_route_needs_no_tuning(kbit, env, cache):
    said = kbit("tune", "--backend", "cpu", env=env).stdout
    assert "has one route, so there is nothing to tune" in said
    report = kbit.json("tune", "--backend", "cpu", env=env)
    assert (report["vendor"], report["profile"], report["timings"]) == (None, None, [])
    assert not cache.exists()


def test_a_busy_gpu_is_not_timed(kbit, env, cache):
    assert "other work" in kbit("tune", env=env | {"KBIT_TEST_LOAD": 90}, status=1).stderr
    assert not cache.exists()


def test_a_profile_that_cannot_be_stored_leaves_nothing(kbit, env, cache):
    (cache / PROFILE).mkdir(parents=True)
    assert f"cannot write {cache / PROFILE}" in kbit("tune", env=env, status=1).stderr
    assert list((cache / "kbit").iterdir()) == [cache / PROFILE]


def test_the_cache_folder_is_an_absolute_one(kbit, env, tmp_path):
    env |= {"XDG_CACHE_HOME": "relative", "HOME": tmp_path}
    assert kbit.json("tune", env=env)["profile"] == str(tmp_path / ".cache" / PROFILE)
    assert "no cache folder" in kbit("tune", env=env | {"HOME": ""}, status=1).stderr
