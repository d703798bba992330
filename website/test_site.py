"""The rendered site, in a browser. `make site` runs this; it needs Chrome or Chromium, and chromedriver on the PATH."""

import os
import re
import shutil
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import unquote

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

HERE = Path(__file__).resolve().parent
SITE = HERE.parent / "_site"
PAGES = {page.relative_to(SITE).as_posix(): page.read_text("utf-8") for page in sorted(SITE.rglob("*.html"))}
WIDTHS = [390, 1024, 1280]
MISFITS = (HERE / "misfits.js").read_text()
DRAWN = """return window.ready?.then(() => [...document.querySelectorAll(".plotly-figure > div")].every(
    (plot) => plot.layout?.width === plot.parentNode.clientWidth))"""


class Browser(webdriver.Chrome):
    address: str

    def resize(self, width):
        metrics = {"width": width, "height": 844, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def visit(self, page, width):
        self.get("about:blank")
        self.resize(width)
        self.get(f"{self.address}/{page}")
        self.execute_script("document.querySelectorAll('details').forEach((fold) => fold.open = true)")
        self.wait(lambda _: self.execute_script(DRAWN))

    def wait(self, condition):
        return WebDriverWait(self, 120, poll_frequency=0.2).until(condition)

    def misfits(self):
        self.wait(lambda _: self.execute_script(DRAWN))
        errors = [entry["message"] for entry in self.get_log("browser") if entry["level"] == "SEVERE"]
        return errors + self.execute_script(MISFITS)


@pytest.fixture(scope="module")
def browser():
    driver = shutil.which("chromedriver")
    assert driver, "Install chromedriver, which on Debian is the package chromium-driver."
    options = webdriver.ChromeOptions()
    for flag in ["headless", "disable-gpu", "disable-quic", "disable-component-update", "hide-scrollbars"]:
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # or Chromium refuses to start
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=SITE))
    Thread(target=server.serve_forever, daemon=True).start()
    with Browser(options, webdriver.ChromeService(driver)) as browser:
        browser.address = f"http://127.0.0.1:{server.server_port}"
        browser.set_script_timeout(120)
        yield browser
    server.shutdown()


@pytest.mark.parametrize(
    "page",
    [page for page, text in PAGES.items() if re.search(r'plotly-figure|<table|<pre class="[^"]*(bash|console)', text)],
)
def test_figures_commands_and_tables_fit(browser, page):
    browser.visit(page, WIDTHS[0])
    found = []
    for width in WIDTHS:
        browser.resize(width)
        found += [f"{width} px: {misfit}" for misfit in browser.misfits()]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("page", "style", "complaint"),
    [
        ("nbs/lib/figures/arms.html", ".js-plotly-plot { margin-left: 200px }", "is cut off"),
        ("nbs/lib/figures/arms.html", ".xtick text { font-size: 150px !important }", "overlaps"),
        ("docs/notebooks.html", "pre span { white-space: pre }", "runs off its box"),
        ("docs/notebooks.html", ".code-copy-button { display: none }", "no copy button"),
        ("docs/notebooks.html", "td { min-width: 500px !important }", "hides a column"),
    ],
)
def test_a_spoilt_page_is_noticed(browser, page, style, complaint):
    browser.visit(page, 390)
    browser.execute_script("document.head.insertAdjacentHTML('beforeend', arguments[0])", f"<style>{style}</style>")
    assert complaint in " ".join(browser.misfits())


def test_a_swipe_on_a_figure_scrolls_the_page(browser):
    browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": True})
    browser.visit("nbs/lib/figures/arms.html", 390)
    start = browser.execute_script("""
        document.querySelector(".nsewdrag").scrollIntoView({ block: "center", behavior: "instant" });
        return scrollY""")
    for kind, y in [("touchStart", 422), *(("touchMove", y) for y in range(402, 200, -20)), ("touchEnd", None)]:
        points = [{"x": 220, "y": y}] if y else []
        browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": False})
    assert browser.execute_script("return scrollY") > start + 100


@pytest.mark.parametrize(
    ("query", "pages"),
    [
        ("LoRA", "docs/(sources|training|subspace|filter)|nbs/anchor"),
        ("check my packing", "docs/(corpus|chats|crop)"),
        ("rerun a study", "docs/(studies|notebooks)"),
        ("anchor a concept", "docs/training|nbs/anchor"),
        ("gradient accumulation trainer", "docs/training"),
        ("clean a data set", "docs/(cleaning|filter)"),
        ("excel csv", "docs/files"),
        ("checkpo", "docs/"),
        ("fit_basis", "website/reference.*#uws_crop.subspace.fit_basis"),
    ],
)
def test_a_users_words_lead_to_the_manual(browser, query, pages):
    browser.visit("docs/notebooks.html", 1280)
    browser.find_element(By.CSS_SELECTOR, "#quarto-search button").click()
    box = browser.wait(lambda _: browser.find_element(By.CSS_SELECTOR, ".aa-Input"))
    browser.execute_cdp_cmd("Input.insertText", {"text": query})
    assert box.get_attribute("value") == query
    first = browser.wait(lambda _: browser.find_element(By.CSS_SELECTOR, ".aa-Item a"))
    assert re.match(f"{browser.address}/({pages})", first.get_attribute("href"))


def test_every_page_has_a_title_of_its_own():
    titles = {page: re.search(r"<title>(.*?)( – uws-crop)?</title>", text)[1] for page, text in PAGES.items()}
    assert [title for title, count in Counter(titles.values()).items() if count > 1] == []
    assert [page for page, title in titles.items() if title == Path(page).stem] == []


def test_every_link_to_the_reference_finds_its_entry():
    entries = set(re.findall(r'<section id="([^"]+)"', PAGES["website/reference.html"]))
    links = {unquote(name) for text in PAGES.values() for name in re.findall(r'href="[^"]*#(uws_crop\.[^"]+)"', text)}
    assert links <= entries
    assert "website/reference.html#uws_crop.subspace.fit_basis" in PAGES["docs/subspace.html"]
