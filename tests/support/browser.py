"""Headless Chromium, kept off the network."""

import io
import shutil
import time
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")

_QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
_SOFTWARE_GL = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader"]


@contextmanager
def page_at(url):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_QUIET + _SOFTWARE_GL)
        page = browser.new_page(viewport={"width": 800, "height": 450})
        page.route(lambda address: not address.startswith(url), lambda route: route.abort())
        page.goto(url)
        yield page
        browser.close()


def screenshot_when(page, ready, seconds=90):
    """[H, W, 3]"""
    deadline = time.monotonic() + seconds
    while True:
        pixels = np.array(Image.open(io.BytesIO(page.screenshot())).convert("RGB")).astype(int)
        if ready(pixels):
            return pixels
        assert time.monotonic() < deadline, "the page never showed what was expected"
        time.sleep(0.3)
