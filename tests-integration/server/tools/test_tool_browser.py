"""The playground in Chromium. Screenshots are left in pytest's temporary folder."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from samples import CAPITAL

expect.set_options(timeout=60_000)


@pytest.fixture
def page(tmp_path):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 720})
        faults, urls = [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        page.screenshot(path=tmp_path / "playground.png")
        assert not faults
        assert all(url.startswith(page.url) for url in urls)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".assistant").last


def test_chat_streams_and_the_plots_move(page, smol):
    page.goto(smol.url)
    expect(page.locator("#model")).to_contain_text("smol")
    expect(page.locator("#throughput output")).to_have_text("0 tokens/s")
    page.get_by_label("Temperature").fill("0")
    turn = say(page, CAPITAL)
    expect(turn).to_contain_text(re.compile(r"Paris.*\d+ tokens", re.DOTALL))

    page.get_by_label("Max tokens").fill("150")
    turn = say(page, "Tell a long story about it. <img src=x onerror=alert(1)>")
    expect(page.locator("#throughput output")).to_have_text(re.compile(r"^[1-9].* tokens/s"))
    expect(turn.locator(".note")).to_have_text(re.compile(r" [1-9]\d* of \d+ prompt tokens cached"))
    expect(page.locator("#first-token output")).to_contain_text("ms")
    expect(page.locator("#between-tokens output")).to_contain_text("ms")
    assert page.locator("#turns img").count() == 0


def test_the_key_is_asked_for_and_stop_and_errors_show(page, guarded):
    page.goto(guarded.url)
    page.get_by_label("API key").fill(guarded.key)
    page.keyboard.press("Tab")
    expect(page.locator("#model")).to_contain_text("tiny")
    expect(say(page, "x" * 40_000)).to_contain_text("the context is")
    page.get_by_role("button", name="New chat").click()

    guarded.engine().suspend()
    try:
        turn = say(page, "Hi")
        page.get_by_role("button", name="Stop").click()
        expect(turn).to_contain_text("stopped")
    finally:
        guarded.engine().resume()
    guarded.wait_until_idle()
