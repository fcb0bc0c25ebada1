"""Real JupyterLab in headless Chromium, with the kernel and with the magic."""

import json
import os
import re
import subprocess
import urllib.request
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import programs
from tests.support.notebook import BIN
from tests.support.server import closed_port, eventually

expect.set_options(timeout=90_000)
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
CARD = (
    "import torch\naxis = torch.linspace(-4, 4, 512)\n"
    "torch.sinc(torch.hypot(axis[:, None], axis[None]))"
)
PLOT = (
    "import matplotlib.pyplot as plt\n"
    "plt.figure(figsize=(7, 1.6)); plt.plot(axis, torch.sinc(axis));"
)
SLIDER = (
    "import os, ipywidgets\n@ipywidgets.interact(n=(0, 9))\n"
    "def where(n=4):\n    print(n, 'in', os.getcwd().split('/')[-4])"
)


@pytest.fixture
def lab(server, tmp_path, theme):
    settings = tmp_path / "settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "themes.jupyterlab-settings").write_text(
        json.dumps({"theme": f"JupyterLab {theme}"})
    )
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    (tmp_path / "work").mkdir()
    env = {
        name: str(tmp_path / name)
        for name in (
            "JUPYTER_CONFIG_DIR",
            "JUPYTER_DATA_DIR",
            "JUPYTERLAB_WORKSPACES_DIR",
            "IPYTHONDIR",
            "KCORAL_HOME",
        )
    }
    env |= {
        "JUPYTERLAB_SETTINGS_DIR": str(tmp_path / "settings"),
        "KCORAL_URL": server.url,
        "KCORAL_TOKEN": server.token,
        "JUPYTER_TOKEN": "test",
    }
    url = f"http://127.0.0.1:{(port := closed_port())}"
    options = [
        "--no-browser",
        "--allow-root",
        f"--port={port}",
        "--ip=127.0.0.1",
        "--LabApp.extension_manager=readonly",
        "--LabApp.news_url=",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]

    def is_up():
        try:
            return urllib.request.urlopen(f"{url}/api").status == 200
        except OSError:
            return False

    chromium = programs.require("chromium")
    with subprocess.Popen(
        [BIN / "jupyter-lab", *options], cwd=tmp_path / "work", env=os.environ | env
    ) as process:
        try:
            eventually(is_up)
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
                page = browser.new_page(viewport={"width": 1250, "height": 1500})
                page.set_default_timeout(90_000)
                page.goto(f"{url}/lab?token=test")
                yield page
        finally:
            process.terminate()


def run(page, code):
    """Type into the last cell and run it. Returns its output area."""
    index = page.locator(".jp-Notebook .jp-CodeCell").count() - 1
    cell = page.locator(".jp-Notebook .jp-CodeCell").nth(index)
    cell.locator(".cm-content").click()
    page.keyboard.insert_text(code)
    page.keyboard.press("Shift+Enter")
    expect(page.locator(".jp-Notebook .jp-CodeCell")).to_have_count(index + 2)
    return cell.locator(".jp-OutputArea").first


def screenshot(page, name, first, last):
    if folder := os.environ.get("KCORAL_SCREENSHOTS"):
        top, bottom = (page.locator(".jp-CodeCell").nth(i).bounding_box() for i in (first, last))
        clip = top | {"height": bottom["y"] + bottom["height"] - top["y"]}
        page.screenshot(path=Path(folder, f"{name}.png"), clip=clip)


@pytest.mark.parametrize(
    ("entry", "magic", "theme"),
    [("KCoral GPU", "", "Dark"), ("Python 3 (ipykernel)", "%%kcoral\n", "Light")],
    ids=["kernel", "magic"],
)
def test_in_jupyterlab(lab, entry, magic):
    lab.locator(f'.jp-LauncherCard[data-category="Notebook"][title="{entry}"]').click()
    expect(lab.locator(".jp-StatusBar-TextItem", has_text=f"{entry} | Idle")).to_be_visible()
    expect(run(lab, "%load_ext kcoral_jupyter\n%kcoral_connect")).to_contain_text("Round trip")
    expect(run(lab, magic + CARD).locator("img")).to_have_attribute(
        "alt", "the values as a picture"
    )
    expect(run(lab, magic + PLOT).locator(".jp-RenderedImage img")).to_be_visible()
    widget = run(lab, magic + SLIDER)
    expect(widget).to_contain_text("4 in sessions")
    widget.locator(".noUi-handle").focus()
    lab.keyboard.press("ArrowRight")
    expect(widget).to_contain_text("5 in sessions")
    expect(run(lab, "%kcoral_status")).to_contain_text("axis")
    screenshot(lab, *(("lab", 0, 2) if magic else ("dark", 1, 4)))

    sleeping = run(lab, magic + "import time; print('asleep'); time.sleep(600)")
    expect(sleeping).to_contain_text("asleep")
    lab.locator('[data-command="notebook:interrupt-kernel"]').click()
    expect(sleeping).to_contain_text("KeyboardInterrupt")

    lab.locator('[data-command="notebook:restart-kernel"]').click()
    with lab.expect_response(re.compile("/restart")):
        lab.locator(".jp-Dialog button.jp-mod-accept").click()
    expect(lab.locator(".jp-StatusBar-TextItem", has_text=f"{entry} | Idle")).to_be_visible()
    expect(run(lab, "%load_ext kcoral_jupyter\n%kcoral print('axis' in dir())")).to_contain_text(
        "False"
    )
