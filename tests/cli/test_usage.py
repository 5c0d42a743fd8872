"""What every subcommand shares."""

import re
import subprocess

import pytest


def test_every_command_has_the_common_options(kbit):
    commands = re.findall(r"^  (\w+) ", kbit("--help").stdout, re.MULTILINE)
    assert {"doctor", "devices"} <= set(commands)
    for command in commands:
        text = kbit(command, "--help").stdout
        assert text.startswith(f"Usage: kbit {command}")
        assert "--backend" in text
        assert "--json" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "Usage: kbit COMMAND"),
        (("doktor\x1b",), r"'doktor\x1b' is not a command"),
        (("doctor", "--verbose"), "unknown option --verbose"),
        (("doctor", "-x"), "unknown option -x"),
        (("doctor", "--backend"), "--backend needs a value"),
        (("doctor", "--json=yes"), "takes no value"),
        (("doctor", "extra"), "unexpected argument 'extra'"),
        (("doctor", "--time-limit", "0"), "from 1 to 3600"),
        (("doctor", "--time-limit", 2**64), "from 1 to 3600"),
    ],
)
def test_a_mistake_exits_with_2(kbit, arguments, message):
    result = kbit(*arguments, status=2)
    assert message in result.stderr
    assert not result.stdout


def test_a_failure_exits_with_1(kbit):
    assert "there is no kbit-absent.so" in kbit("devices", "--backend", "absent", status=1).stderr


def test_output_that_cannot_be_written_is_a_failure(kbit):
    with open("/dev/full", "wb") as full:
        process = kbit.start("--help", stdout=full, stderr=subprocess.PIPE)
    assert b"cannot write" in process.communicate()[1]
    assert process.returncode == 1


def test_the_library_exports_only_its_api(build_dir):
    command = ["nm", "--dynamic", "--defined-only", build_dir / "core" / "libkbit.so.1"]
    symbols = [
        line.split()[-1] for line in subprocess.check_output(command, text=True).splitlines()
    ]
    assert "kbit_matmul4@@KBIT_1.0" in symbols
    assert [name for name in symbols if not name.lower().startswith("kbit_")] == []
