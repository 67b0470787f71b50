"""`python -m tests.gpu`, without a GPU."""

import getpass
import importlib.util
import re
from pathlib import Path

import pytest

from tests.gpu import __main__ as report

TESTS = """
import getpass, os, pytest

def test_crash(cp):
    os._exit(1)

def test_right(cp):
    assert cp.ones(2).sum() == 2

def test_wrong(cp):
    raise OSError(f"{getpass.getuser()} can't open {__file__}")

def test_skipped(cp):
    pytest.skip("no reason")
"""


def test_whole_flow_on_the_stand_in(capsys, tmp_path):
    if importlib.util.find_spec("torch") is None:  # importing it here would take seconds
        pytest.skip("PyTorch isn't installed")
    (tmp_path / "conftest.py").write_text("from tests.gpu.conftest import *")
    (tmp_path / "test_sample.py").write_text(TESTS)
    assert report.main(["--standin", "--tests", str(tmp_path / "test_sample.py"), "--workloads", "springs"]) == 1
    text = capsys.readouterr().out
    assert "NOT FROM A GPU" in text.splitlines()[0]
    assert "Tests: 1 passed, 2 failed, 1 skipped" in text
    assert "test_sample::test_wrong[standin]\n    OSError: <name> can't open <path>\n" in text
    assert re.search(r"springs +eager +[\d.]+ ms +[\d.]+  target 1.50: not judged", text)
    assert re.search(r"springs +compiled +[\d.]+ ms +[\d.]+  target 0.33: not judged", text)
    assert "/" not in text


def test_failed_workloads_and_verdicts(monkeypatch):
    def timed(seconds, check=1.0):
        return {"seconds": seconds, "checks": [check]}

    answers = [timed(1), {"failure": "it crashed"}, timed(0.3), timed(1), timed(1.6), timed(0.1, 2.0)]
    monkeypatch.setattr(report, "ask", lambda *_: answers.pop(0))
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: True)
    lines, sound = report.report_times(["springs", "seismic"], "gpu", 1)
    ends = ["ms", "failed: it crashed", "0.30  target 0.33: met", "ms", "1.60  target 1.50: missed", "from PyTorch's"]
    assert all(map(str.endswith, lines[1:], ends)) and len(lines) == 7 and not sound, lines


def test_without_pytorch(monkeypatch):
    monkeypatch.setattr(report, "ask", lambda *_: {"seconds": 0.002})
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    lines, sound = report.report_times(["mlp"], "gpu", 1)
    assert "PyTorch isn't installed" in lines[1] and lines[2].endswith("2.00 ms") and sound


def test_without_a_gpu(capsys):
    if "device" in (machine := report.ask(["gpu"], 100)):
        pytest.skip("there is a GPU")
    assert machine["lack"].startswith("CuPy finds no GPU" if importlib.util.find_spec("cupy") else "CuPy can't be")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "ask", lambda *_: machine)
        assert report.main([]) == 2
    assert "No GPU was used" in capsys.readouterr().out


def test_a_process_that_hangs_or_dies():
    assert report.run(["-c", "import time; time.sleep(99)"], 0.1)[1] == "it was stopped after 0.1 s"
    assert report.run(["-c", "import os; os.kill(os.getpid(), 9)"], 99)[1] == "it crashed with signal 9"


@pytest.mark.parametrize(
    "private",
    ["/data/jo/x.py", "'/data/jo smith/x.py'", r"C:\Users\jo\x.py", "~/jo", "jo/x.cu", str(Path.home() / "jo")],
)
def test_paths_are_left_out(private):
    assert report.anonymous(f"{getpass.getuser()}: no {private}, or 1 / 2") == "<name>: no <path>, or 1 / 2"
