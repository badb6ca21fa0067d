import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.unit.report.runs import page_of
from tests.waiting import PATIENCE

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


class BrowserTab:
    """One tab, with the requests that it has made and the messages on its console."""

    def __init__(self, page, folder):
        self.page, self._folder = page, folder
        self.requests, self.complaints = [], []
        page.set_default_timeout(1000 * PATIENCE)
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("console", lambda message: self.complaints.append(message.text))
        page.on("pageerror", lambda error: self.complaints.append(str(error)))
        page.on("dialog", lambda dialog: (self.complaints.append(dialog.message), dialog.dismiss()))

    def open(self, case):
        path = self._folder / f"{case.__name__}.html"
        if not path.exists():
            path.write_text(page_of(*case()), encoding="utf-8")
        self.requests.clear()
        self.complaints.clear()
        self.show(1200)
        self.page.goto(path.as_uri())
        return self.page

    def show(self, width, media="screen", scheme="light"):
        self.page.set_viewport_size({"width": width, "height": 800})
        self.page.emulate_media(media=media, color_scheme=scheme)


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("RTJ_TEST_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "Install Chromium, or name it in RTJ_TEST_CHROMIUM."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture(scope="module")
def tab(browser, tmp_path_factory):
    return BrowserTab(browser.new_page(), tmp_path_factory.mktemp("reports"))
