"""`report.html`, in a real browser."""

import contextlib
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.fast.world import Drafting

MARKUP = '</script><a href="#x">link</a><img src=x onerror=alert(1)>'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture
def visit():
    """Open a file with no network. It must raise no error and ask for nothing else."""
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")

    def visit(path, width):
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
            page = browser.new_page(offline=True, viewport={"width": width, "height": 900})
            requests, errors = [], []
            page.on("request", lambda request: requests.append(request.url))
            page.on("pageerror", errors.append)
            page.on("dialog", errors.append)
            page.on("console", lambda line: line.type == "error" and errors.append(line.text))
            page.goto(path.as_uri())
            page.wait_for_selector("#latency .point")
            yield page
            browser.close()
        assert ([url for url in requests if url[:5] not in ("data:", "blob:")], errors) == (
            [path.as_uri()],
            [],
        )

    return contextlib.contextmanager(visit)


def test_the_charts_are_drawn_and_the_operators_words_stay_text(tune, world, visit, write):
    world.drafters = {"ngram": Drafting(0.7, {1: 0.2, 8: 0.25}, faults={"swap": (1, 1)})}
    flags = ["--k=1,2,6,12", "--show-prompts", f"--workload={write(MARKUP, '<i>.txt')}"]
    outcome = tune(*flags, candidates=[f"ngram,served_model_name={MARKUP}"])
    with visit(tune.out / "report.html", 1200) as page:
        assert page.inner_text("#recommendation") == outcome.results["recommendation"]["sentence"]
        # At each of two concurrencies: four values of K, auto, two with the lookup, a fresh start.
        assert page.locator("#speedup .scatterlayer .point").count() == 16
        assert page.locator("#acceptance .heatmap-label").first.text_content() == "70%"
        assert page.locator("#latency .scatterlayer .trace").count() == 7
        for place in ("#speedup .legendtext", "#acceptance .ytick", "#latency .legend"):
            assert MARKUP in page.locator(place).first.text_content()
        assert f"for the prompt {MARKUP!r}" in page.inner_text("body")
        assert page.locator("a, img, i").count() == 0


def test_a_run_with_no_drafter_left_still_draws_on_a_phone(tune, world, visit):
    world.drafters = {"ngram": Drafting(0, {}, crashes=1)}
    tune(candidates=["ngram"])
    with visit(tune.out / "report.html", 390) as page:
        assert "The engine ended <b>early</b>" in page.inner_text("ul")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
