"""The page at /, in headless Chromium. With CONSOLE_SCREENSHOTS=FOLDER, the tests save what they see there."""

import asyncio
import contextlib
import os
import re
import shutil
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.mock_node import MockDecodeNode
from common_engine.config import NodeSettings
from tests.support.cluster import Cluster, wait_until
from tests.support.models import save_scripted_model

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
expect.set_options(timeout=60_000)

PHONE = {"width": 360, "height": 740}
MARKUP = ['<img src="x" onerror="document.title=1">', "<b>bold</b>", "<script>document.title=1</script>"]


@pytest.fixture
def page():
    """A test fails if its page has a script error, or asks for anything but the router."""
    # Chromium's own background requests get no address.
    arguments = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)
        with contextlib.closing(browser):
            page = browser.new_page(viewport={"width": 1280, "height": 800})
            problems = []
            page.on("pageerror", problems.append)
            page.on("request", lambda request: "//127.0.0.1:" in request.url or problems.append(request.url))
            page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
            yield page
    assert problems == []


def save_screenshot(page, name):
    if folder := os.environ.get("CONSOLE_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


def fits_its_width(page):
    return page.evaluate("() => document.documentElement.scrollWidth <= innerWidth")


def tab_to(page, selector):
    for _ in range(40):
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
        page.keyboard.press("Tab")
    pytest.fail(f"The Tab key does not reach {selector}.")


def test_it_shows_a_hand_off_and_the_failover_from_a_killed_node(cluster, page):
    cluster.start("prefill", "prefill-0")
    for name in ("decode-0", "decode-1"):
        cluster.start("decode", name, {"STEP_SECONDS": "0.03"}, faulty=True)
    api = cluster.router(slo_ttft_ms=60_000, slo_tpot_ms=5000)
    api.wait_for_nodes("prefill-0", "decode-0", "decode-1")
    page.goto(api.url)
    expect(page.locator(".pool.decode h4")).to_contain_text("2 of 2 ready")
    page.get_by_label("Prefill", exact=False).and_(page.locator("select")).select_option("remote")
    page.get_by_label("Max tokens").fill("20")
    page.get_by_label("Message").fill("A confidential question, which is long enough to fill a few blocks of KV.")
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".reply-timeline")).to_contain_text("A prefill node computed the prompt")
    expect(page.locator(".reply-timeline .bar")).to_have_accessible_name(
        re.compile("queue .*prefill .*transfer .*decode")
    )
    expect(page.locator(".pool.prefill .node")).to_contain_text("KiB sent")
    expect(page.locator(".figures")).to_contain_text("100% met the SLO")

    with api.stream(prompt="Hello", max_tokens=400, ignore_eos=True) as response:
        next(response.events)
        lost = response.headers["x-baton-decode-node"]
        expect(page.locator(".request").first).to_contain_text("running")
        cluster.processes[lost].kill()
        expect(page.locator(".node", has_text=lost)).to_contain_text("unreachable")
        assert list(response.events)[-1] == "[DONE]"
    request = page.locator(".request", has_text="failed over")
    request.locator("summary").click()
    (other,) = {"decode-0", "decode-1"} - {lost}
    expect(request).to_contain_text(f"{lost} was lost. The stream went on at {other}.")
    expect(request.locator(".failover")).to_be_visible()
    save_screenshot(page, "failover")
    assert "confidential" not in api.http.get("/console/state").text

    cluster.processes["router"].kill()
    expect(page.get_by_role("status")).to_contain_text("The router does not answer")


def test_it_works_by_keyboard_on_a_phone_behind_a_prefix_and_markup_stays_text(page, tmp_path):
    (tmp_path / "keys.yaml").write_text("team: {key: team}\nops: {key: ops, operator: true}")
    with Cluster(tmp_path, save_scripted_model(tmp_path / "model", MARKUP)) as cluster:
        cluster.start("decode", "decode-0")
        settings = {"api_keys_file": tmp_path / "keys.yaml", "root_path": "/llm", "api_server_count": 2}
        api = cluster.router(served_model_name=MARKUP[1] + "x" * 80, **settings)
        wait_until(api.healthy)
        assert api.http.get("/console/state").status_code == 401
        api.post(prompt="Hi", headers={"authorization": "Bearer team", "x-request-id": "<b>id</b>"})
        page.set_viewport_size(PHONE)
        page.goto(f"{api.url}/llm")
        for key, message in (("team", "needs an operator's API key"), ("ops", "That key was refused")):
            expect(page.locator("#key-form")).to_contain_text(message)
            expect(page.get_by_label("API key")).to_be_focused()
            page.keyboard.type(f"{key}\n")
        expect(page.locator(".request")).to_have_count(1)
        tab_to(page, "#message")
        page.keyboard.type("<i>Hello</i>\n")
        expect(page.locator(".answer")).to_have_text("".join(MARKUP))
        expect(page.locator(".question")).to_have_text("<i>Hello</i>")
        expect(page.locator(".request .badge")).to_have_text(["done", "done"])
        tab_to(page, ".request:last-child summary")
        page.keyboard.press("Enter")
        expect(page.get_by_text("<b>id</b>")).to_be_visible()
        # A new request comes in above the one that has the focus.
        api.post(prompt="Hi", headers={"authorization": "Bearer team"})
        expect(page.locator(".request")).to_have_count(3)
        expect(page.locator(".request[open] summary")).to_be_focused()
        assert page.locator("main").locator("b, i, img, script").count() == 0
        assert page.title() == "Baton"
        assert fits_its_width(page)
        save_screenshot(page, "phone")

        tab_to(page, "a[href=docs]")
        page.keyboard.press("Enter")
        page.locator("summary", has_text="/v1/chat/completions").press("Enter")
        expect(page.locator("tr", has_text="bad_words")).to_contain_text("[string]")
        assert fits_its_width(page)
        save_screenshot(page, "docs")


@contextlib.contextmanager
def stand_in_nodes(settings, count):
    nodes = [MockDecodeNode(settings, f"node-{number}", 0.01) for number in range(count)]
    stop = threading.Event()

    async def run():
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(node.run()) for node in nodes]
            await asyncio.to_thread(stop.wait)
            for task in tasks:
                task.cancel()

    thread = threading.Thread(target=asyncio.run, args=[run()])
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_it_shows_256_nodes_and_finds_one_among_them(cluster, page, tiny_model, tmp_path):
    api = cluster.router(load_format="dummy")
    with stand_in_nodes(NodeSettings(model=str(tiny_model), directory=(tmp_path / "directory").as_uri()), 256):
        page.goto(api.url)
        expect(page.locator(".pool.decode h4")).to_contain_text("256 of 256 ready")
        expect(page.locator(".node")).to_have_count(256)
        expect(page.get_by_role("heading", name="Recent requests")).to_be_in_viewport()
        save_screenshot(page, "many-nodes")
        tab_to(page, ".nodes")
        page.keyboard.press("End")
        expect(page.get_by_text("node-255")).to_be_in_viewport()
        page.get_by_label("Find nodes").fill("node-137")
        expect(page.locator(".node strong")).to_have_text(["node-137"])
        page.set_viewport_size(PHONE)
        assert fits_its_width(page)
