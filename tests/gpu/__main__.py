"""Run the GPU tests and the benchmark beside PyTorch, and print a report that is safe to send: python -m tests.gpu"""

import argparse
import contextlib
import getpass
import importlib.metadata
import importlib.util
import json
import math
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]
WORKLOADS = ("springs", "mlp", "curve", "seismic")
# The most that a time may be, as a multiple of PyTorch's.
TARGETS = {(name, "eager"): 1.5 for name in WORKLOADS} | {(name, "compiled"): 1 / 3 for name in ("springs", "seismic")}
_WIDTH = 200


def anonymous(text):
    """One short line, without paths or the names of the user and the machine."""
    for folder in (ROOT, sys.prefix, os.path.expanduser("~"), tempfile.gettempdir()):  # these may hold spaces
        text = text.replace(str(folder), "/folder") if len(str(folder)) > 1 else text
    text = re.sub(r"\x1b\[[0-9;]*m", "", text)
    text = re.sub(r"""(['"])(?:[A-Za-z]:|~)?[/\\].*?\1|[^\s'"(\[=]*[/\\]+[\w.][^\s'")\],]*""", "<path>", text)
    names = [platform.node(), platform.node().partition(".")[0]]
    with contextlib.suppress(KeyError, OSError):
        names.append(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", "<name>", text, flags=re.IGNORECASE)
    return text if len(text) <= _WIDTH else text[: _WIDTH - 3] + "..."


def last_line(text):
    return anonymous((text.strip().splitlines() or [""])[-1].strip())


def run(arguments, limit):
    """What Python prints, and why it failed if it did."""
    with tempfile.TemporaryFile("w+", errors="replace") as out, tempfile.TemporaryFile("w+", errors="replace") as err:
        process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stdout=out, stderr=err, process_group=0)
        try:
            code = process.wait(limit)
        except subprocess.TimeoutExpired:
            return "", f"it was stopped after {limit:g} s"
        finally:
            if process.poll() is None:  # its workers would keep the GPU busy
                os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
                process.wait()
        out.seek(0)
        err.seek(0)
        printed = out.read()
        if code < 0:
            return printed, f"it crashed with signal {-code}"
        return printed, (last_line(err.read()) or last_line(printed) or f"exit code {code}") if code else None


def ask(arguments, limit):
    printed, failure = run(["-m", "tests.gpu.timing", *arguments], limit)
    answers = [line for line in printed.splitlines() if line.startswith('{"')]
    return json.loads(answers[-1]) if answers and not failure else {"failure": failure or "it gave no answer"}


def version(package):
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def tests_in(file, kind, limit):
    """The name of each test, with its outcome and a failure's last line."""
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder) / "tests.xml"
        chosen = ["-m", "gpu"] if kind == "gpu" else ["-k", kind]
        _, failure = run(["-m", "pytest", "-q", str(file), *chosen, f"--junitxml={record}"], limit)
        if not record.exists():
            yield Path(file).stem, "failed", failure
            return
        for case in ElementTree.parse(record).iter("testcase"):
            name, faults = f"{Path(file).stem}::{case.get('name')}", case.findall("failure") + case.findall("error")
            if faults:
                yield name, "failed", last_line(faults[0].text or faults[0].get("message", ""))
            else:
                yield name, "passed" if case.find("skipped") is None else "skipped", ""


def report_tests(files, kind, limit):
    found = []
    for file in files:
        print(f"[testing {Path(file).stem}]", file=sys.stderr)
        found += tests_in(file, kind, limit)
    counts = {word: sum(outcome == word for _, outcome, _ in found) for word in ("passed", "failed", "skipped")}
    lines = ["Tests: " + ", ".join(f"{count} {word}" for word, count in counts.items())]
    alike = {}
    for name, outcome, line in found:
        if outcome == "failed":
            alike.setdefault(line, []).append(anonymous(name))
    for line, names in alike.items():
        lines += [f"  {names[0]}" + f" and {len(names) - 1} more" * (len(names) > 1), f"    {line}"]
    return lines, not alike


def row(name, tool, found, peer, judged):
    """A line of the benchmark, and whether the run gave the right gradients."""
    start = f"  {name:9}{tool:10}"
    if "failure" in found:
        return f"{start}failed: {found['failure']}", False
    start += f"{found['seconds'] * 1e3:10.2f} ms"
    if tool == "torch" or "seconds" not in peer:
        return start, True
    if not all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(found["checks"], peer["checks"], strict=True)):
        return f"{start}  its gradient differs from PyTorch's", False
    ratio, target = found["seconds"] / peer["seconds"], TARGETS.get((name, tool))
    verdict = ("met" if ratio <= (target or 0) else "missed") if judged else "not judged"
    return f"{start}{ratio:9.2f}" + (f"  target {target:.2f}: {verdict}" if target else ""), True


def report_times(names, kind, limit):
    lines = ["Value and gradient in doubles: the median time after warming up, and its ratio to PyTorch's"]
    tools, sound = ["torch", "eager", "compiled"], True
    if importlib.util.find_spec("torch") is None:
        lines.append("  PyTorch isn't installed, so there are no ratios.")
        tools.remove("torch")
    for name in names:
        print(f"[timing {name}]", file=sys.stderr)
        found = {tool: ask([kind, name, tool], limit) for tool in tools}
        for tool in tools:
            line, right = row(name, tool, found[tool], found.get("torch", {}), kind == "gpu")
            lines += [line, *(f"    note: {anonymous(note)}" for note in found[tool].get("notes", ()))]
            sound &= right
    return lines, sound


def main(arguments=None):
    """The exit code is 1 after a failure, and 2 without a GPU. A missed target is no failure."""
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument("--tests", nargs="*", metavar="FILE", default=sorted(Path(__file__).parent.glob("test_*.py")))
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--limit", type=float, default=3600, help="seconds for one file of tests, or one timing")
    parser.add_argument("--standin", action="store_true", help="try this command without a GPU, at a tiny size")
    given = parser.parse_args(arguments)
    kind = "standin" if given.standin else "gpu"
    machine = ask([kind], given.limit)
    packages = ", ".join(f"{name} {version(name)}" for name in ("diffmagic", "numpy", "scipy", "torch"))
    lines = [
        "diffmagic GPU report" + ": NOT FROM A GPU. It ran on a stand-in, and its times mean nothing" * given.standin,
        f"Python {platform.python_version()} on {platform.system()} {platform.machine()}",
        f"{packages}, cupy {machine.get('cupy', 'not available')}",
    ]
    if "device" not in machine:
        why = anonymous(machine.get("lack") or f"CuPy failed to start: {machine['failure']}")
        print(*lines, f"No GPU was used, and nothing was tested or timed. {why}", sep="\n")
        return 2
    tests, passed = report_tests([Path(file).resolve() for file in given.tests], kind, given.limit)
    times, sound = report_times(given.workloads, kind, given.limit)
    print(*lines, f"GPU: {machine['device']}", "", *tests, "", *times, sep="\n")
    return 0 if passed and sound else 1


if __name__ == "__main__":
    sys.exit(main())
