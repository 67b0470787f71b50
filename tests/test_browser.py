"""What users see: a real JupyterLab in headless Chromium. Set SCREENSHOTS to a folder to keep the pictures."""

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
    assert output.locator("mark").inner_text() == "level > cutoff"
    assert output.locator("img").evaluate_all("all => all.map(i => i.naturalWidth > 0)") == [True, True]
    assert "# $a$ <b>" in page.locator(".diffmagic").nth(1).inner_text()
    cell.screenshot(path=folder / f"{name}-cell.png")
    page.screenshot(path=folder / f"{name}.png")
    for part in (output.locator("mark"), output.get_by_text("nothing"), output.locator("td code").first):
        part.screenshot(path=folder / "part.png")
        assert np.ptp(matplotlib.image.imread(folder / "part.png")[..., :3].mean(-1)) > 0.45  # ink against paper


def test_light_dark_and_untrusted(lab, tmp_path):
    folder = pathlib.Path(os.environ.get("SCREENSHOTS", tmp_path))
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = [nbformat.v4.new_code_cell(source) for source in (SETUP, CELL, LINES, REFUSED, "print('not reached')")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "live.ipynb")
    with playwright.sync_playwright() as driver:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=quiet)
        page = open_notebook(browser, lab, "live")
        page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        page.get_by_text("MutationError").wait_for()
        page.wait_for_function(IDLE)
        assert page.locator(".jp-CodeCell").nth(4).locator(".jp-OutputArea-output").count() == 0
        assert_legible(page, folder, "light")

        saved = nbformat.from_dict(page.evaluate("jupyterapp.shell.currentWidget.model.toJSON()"))
        for cell in saved.cells:
            cell.metadata.pop("trusted", None)
        nbformat.write(saved, tmp_path / "untrusted.ipynb")
        untrusted = open_notebook(browser, lab, "untrusted")
        assert not untrusted.evaluate("jupyterapp.shell.currentWidget.model.cells.get(1).trusted")
        assert_legible(untrusted, folder, "untrusted")

        page.evaluate("jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'})")
        page.wait_for_selector("body[data-jp-theme-light='false']", state="attached")
        page.wait_for_selector("#jupyterlab-splash", state="detached")
        assert_legible(page, folder, "dark")
        browser.close()
