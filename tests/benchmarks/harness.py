"""What the benchmarks share: timing, a process for each measurement, and the manual's tables."""

import importlib
import json
import subprocess
import sys
import textwrap
import time


def seconds(function, *arguments, clock=time.perf_counter):
    began = clock()
    function(*arguments)
    return clock() - began


def best(function, *arguments, clock=time.perf_counter):
    """The least time of three calls or more."""
    times = []
    while len(times) < 3 or (sum(times) < 0.5 and len(times) < 200):
        times.append(seconds(function, *arguments, clock=clock))
    return min(times)


def as_function(name, params, cell):
    """The source of a function that returns the cell's last line."""
    *body, last = cell.strip().splitlines()
    return f"def {name}({', '.join(params.split())}):\n" + textwrap.indent("\n".join([*body, f"return {last}"]), "    ")


def apart(function, *arguments, limit=None):
    """Calls a module's function in a new process. Gives None if that fails, or takes over `limit` seconds."""
    module = function.__globals__["__spec__"].name
    command = [sys.executable, "-m", __spec__.name, module, function.__name__, json.dumps(arguments)]
    try:
        run = subprocess.run(command, capture_output=True, text=True, timeout=limit, check=True)
    except subprocess.SubprocessError as error:
        said = error.stderr.strip().splitlines() if isinstance(error, subprocess.CalledProcessError) else []
        print(f"{arguments} failed: {said[-1][:200] if said else 'killed, or out of time'}", file=sys.stderr)
        return None
    return json.loads(run.stdout.splitlines()[-1])


def figure(number):
    """Two digits, or all those before the point."""
    if number is None:
        return "failed"
    return f"{number:,.0f}" if abs(number) >= 9.95 else f"{number:#.2g}"


def span(numbers):
    return " to ".join(dict.fromkeys([figure(min(numbers)), figure(max(numbers))]))


def table(header, rows):
    """Prints Markdown, each row as soon as it is known."""
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for row in rows:
        cells = [str(cell) if isinstance(cell, str | int) else figure(cell) for cell in row]
        print(f"| {' | '.join(cells)} |", flush=True)
    print()


def chosen(parser, names, known):
    """The names that were given on the command line, or else all."""
    if unknown := [name for name in names if name not in known]:
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(known)}")
    return names or list(known)


if __name__ == "__main__":
    module, name, arguments = sys.argv[1:]
    print("\n" + json.dumps(getattr(importlib.import_module(module), name)(*json.loads(arguments))))
