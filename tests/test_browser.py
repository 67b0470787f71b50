"""What users see: a real JupyterLab in headless Chromium. Set SCREENSHOTS to a folder to keep the pictures."""

import contextlib
import os
import pathlib
import shutil
import socket
import subprocess
import sys
import time
import urllib.request

import matplotlib.image
import nbformat
import numpy as np
import pytest

playwright = pytest.importorskip("playwright.sync_api")
pytest.importorskip("jupyterlab")
CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")

SETUP = """\
%load_ext diffmagic
import numpy as np
t = np.linspace(0, 5, 50)
rate, source, mixing, cutoff = 0.5, np.sin(3 * t) / 10, np.eye(50), 0.2"""
CELL = """\
%%grad rate source mixing cutoff
level = np.ones(50)
for i in range(1, 50):
    level[i] = level[i - 1] * (1 - 0.1 * rate) + source[i]
seen = (mixing @ level) * (level > cutoff)
np.mean((seen - np.exp(-t)) ** 2)"""
LINES = "%%grad rate --lines\nx = rate\nfor _ in range(20):\n    x = np.tanh(2 * x)\nx  # $a$ <b>"
REFUSED = "%%grad source\nsource -= source.mean()\nsource @ source"
WIDE = [
    """\
rng = np.random.default_rng(0)
ps, field, trace = [1.0] * 41, rng.normal(size=(300, 200)), rng.normal(size=5000)
hot, spike = rng.normal(size=(300, 200)) / 1e5, rng.normal(size=5000) / 1e5
hot[151, 77], spike[2501] = 0.0123, -0.0456
settings = {"a_rather_long_name_for_a_group_of_settings": {"and_one_for_its_rate": np.full((2, 2), -1.2345e-5)}}
held = settings["a_rather_long_name_for_a_group_of_settings"]
%config DiffMagics.max_rows = 8""",
    """\
%%grad ps field trace settings --plot
sum(ps) + 1000 * ps[37] + np.sum(field * hot) + trace @ spike + 1e5 * np.sum(held["and_one_for_its_rate"] ** 2)""",
    """\
%%grad field trace --lines
state = np.tanh(field[:50, :50] @ field[50:100, :50] / 50 + np.outer(trace[:50], trace[50:100]) / 1e5)
for step in range(40):
    state = state-1e-2*np.roll(state,1,axis=0)*np.exp(-state**2)+1e-3*np.sin(state)
np.mean((state - 1.2345e-05) ** 2) / 1e6""",
    "%%grad rate source --estimator score --samples 20\nnp.sum(rng.poisson(rate + source ** 2)) / 12345",
    "%%fit rate cutoff\nrate * np.exp(-cutoff * t) - 1.2345e-5 * np.exp(-t) * (1 + source)",
]
IDLE = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"


@pytest.fixture
def lab(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    folders = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    options = (
        "--no-browser --allow-root --ip=127.0.0.1 --IdentityProvider.token=test --LabApp.expose_app_in_browser=True"
    )
    options += f" --port={port} --LabApp.news_url= --LabApp.extension_manager=readonly"
    options += " --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"
    command = [sys.executable, "-m", "jupyterlab", *options.split()]
    server = subprocess.Popen(command, cwd=tmp_path, env=os.environ | folders, stderr=subprocess.DEVNULL)
    try:
        for _ in range(600):
            try:
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                    f"http://127.0.0.1:{port}/api"
                ).close()
                break
            except OSError:
                time.sleep(0.2)
        else:
            pytest.fail("JupyterLab did not start")
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait(60)


@pytest.fixture
def browser():
    with playwright.sync_playwright() as driver:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        with contextlib.closing(driver.chromium.launch(executable_path=CHROMIUM, args=quiet)) as launched:
            yield launched


@pytest.fixture
def folder(tmp_path):
    return pathlib.Path(os.environ.get("SCREENSHOTS", tmp_path))


def write_notebook(path, sources):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)), metadata=kernel), path)


def untrusted_copy(page, lab, tmp_path):
    saved = nbformat.from_dict(page.evaluate("jupyterapp.shell.currentWidget.model.toJSON()"))
    for cell in saved.cells:
        cell.metadata.pop("trusted", None)
    nbformat.write(saved, tmp_path / "untrusted.ipynb")
    untrusted = open_notebook(page.context.browser, lab, "untrusted")
    assert not untrusted.evaluate("jupyterapp.shell.currentWidget.model.cells.get(2).trusted")
    return untrusted


def open_notebook(browser, lab, name):
    page = browser.new_page(viewport={"width": 1250, "height": 1400})
    page.set_default_timeout(180_000)
    page.goto(f"{lab}/lab/workspaces/{name}/tree/{name}.ipynb?token=test&reset")
    page.wait_for_function(IDLE)
    page.evaluate("jupyterapp.shell.collapseLeft()")
    return page


def assert_legible(page, folder, name):
    cell = page.locator(".jp-CodeCell").nth(1)
    output = cell.locator(".diffmagic")
    assert "no gradient for cutoff" in output.inner_text()
    assert output.locator("mark").all_inner_texts() == ["level > cutoff"] * 2  # no gradient, and a jump
    assert output.locator("img").evaluate_all("all => all.map(i => i.naturalWidth > 0)") == [True, True]
    assert "# $a$ <b>" in page.locator(".diffmagic").nth(1).inner_text()
    cell.screenshot(path=folder / f"{name}-cell.png")
    page.screenshot(path=folder / f"{name}.png")
    for part in (output.locator("mark").first, output.get_by_text("nothing"), output.locator("td code").first):
        part.screenshot(path=folder / "part.png")
        assert np.ptp(matplotlib.image.imread(folder / "part.png")[..., :3].mean(-1)) > 0.45  # ink against paper


def test_light_dark_and_untrusted(lab, browser, folder, tmp_path):
    write_notebook(tmp_path / "live.ipynb", [SETUP, CELL, LINES, REFUSED, "print('not reached')"])
    page = open_notebook(browser, lab, "live")
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    page.get_by_text("MutationError").wait_for()
    page.wait_for_function(IDLE)
    assert page.locator(".jp-CodeCell").nth(4).locator(".jp-OutputArea-output").count() == 0
    assert_legible(page, folder, "light")
    assert_legible(untrusted_copy(page, lab, tmp_path), folder, "untrusted")

    page.evaluate("jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'})")
    page.wait_for_selector("body[data-jp-theme-light='false']", state="attached")
    page.wait_for_selector("#jupyterlab-splash", state="detached")
    assert_legible(page, folder, "dark")


def test_tables_fit_the_window(lab, browser, folder, tmp_path):
    write_notebook(tmp_path / "live.ipynb", [SETUP, *WIDE, "print('all', 'done')"])
    live = open_notebook(browser, lab, "live")
    live.set_viewport_size({"width": 1280, "height": 4000})  # JupyterLab draws only the cells in view
    live.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    live.get_by_text("all done").wait_for()
    for name, page in {"trusted": live, "untrusted": untrusted_copy(live, lab, tmp_path)}.items():
        for width in (1280, 700):
            page.set_viewport_size({"width": width, "height": 4000})
            page.get_by_text("all done").wait_for()
            page.wait_for_function(f"jupyterapp.shell.currentWidget.node.offsetWidth > {width - 100}")
            page.wait_for_function(f"jupyterapp.shell.currentWidget.node.offsetWidth <= {width}")
            for i in range(2, 1 + len(WIDE)):
                page.locator(".jp-CodeCell").nth(i).screenshot(path=folder / f"{name}-{width}-{i}.png")
            hidden = page.locator(".diffmagic").evaluate_all("all => all.map(d => d.scrollWidth - d.clientWidth)")
            assert hidden == [0] * 4, (name, width)
