"""Headless Chromium for the tests of the HTML pages.

    with chromium() as browser, visiting(browser, path) as visit:
        visit.page.get_by_role("button", name="Play").click()
        assert visit.errors == [] and visit.requests == []

Starting the browser takes about a second, so a test module does best to hold `chromium()` in a
fixture of module scope. Playwright allows one at a time in a thread, which rules out session scope.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from playwright.sync_api import Browser, ConsoleMessage, Page, Playwright, Request

DESKTOP = (1280, 900)  # width and height, in CSS pixels
PHONE = (360, 740)

_PROGRAMS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
_FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


@dataclass
class Visit:
    """An open page, and what it has done so far that a self-contained page should not."""

    page: Page
    errors: list[str] = field(default_factory=list)  # console errors and uncaught exceptions
    requests: list[str] = field(default_factory=list)  # every URL asked for but the page's own

    def overflows_sideways(self) -> bool:
        root = "document.documentElement"
        return bool(self.page.evaluate(f"{root}.scrollWidth > {root}.clientWidth"))


@contextmanager
def chromium() -> Iterator[Browser]:
    """Start the browser, or skip the calling test if there is none."""
    api = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=_program(playwright), args=_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def visiting(
    browser: Browser, path: Path, size: tuple[int, int] = DESKTOP, **options: Any
) -> Iterator[Visit]:
    """Open the file at `path`, offline. `options` go to Playwright's `new_context`."""
    url = path.resolve().as_uri()
    width, height = size
    with browser.new_context(
        viewport={"width": width, "height": height}, offline=True, **options
    ) as context:
        visit = Visit(context.new_page())

        def note_message(message: ConsoleMessage) -> None:
            if message.type == "error":
                visit.errors.append(message.text)

        def note_request(request: Request) -> None:
            if request.url != url and not request.url.startswith(("data:", "blob:")):
                visit.requests.append(request.url)

        visit.page.on("console", note_message)
        visit.page.on("pageerror", lambda error: visit.errors.append(str(error)))
        visit.page.on("request", note_request)
        visit.page.goto(url)
        yield visit


def _program(playwright: Playwright) -> str:
    if chosen := os.environ.get("CHROMIUM"):
        return shutil.which(chosen) or pytest.fail(f"CHROMIUM={chosen} is not a program")
    for candidate in (*_PROGRAMS, playwright.chromium.executable_path):
        if found := shutil.which(candidate):
            return found
    pytest.skip(
        "No Chromium found. Put it on PATH, set CHROMIUM to its path, "
        "or run: playwright install chromium"
    )
