"""The server, and the view in a real browser. Those tests are skipped where Chromium or Chrome is not on the PATH."""

import http.client
import json
import re
import shutil
import threading
import webbrowser
from queue import Queue

import numpy as np
import pytest
from photo_files import COLOURS, album, picture, save_backbone

from reliamatch import ReliaMatchError, photos
from reliamatch.photos.inventory import Inventory
from reliamatch.photos.labeling.collection import Collection
from reliamatch.photos.labeling.server import Server
from reliamatch.photos.labeling.session import Session
from reliamatch.photos.labeling.store import LabelFile

STEMS = ["<img src=x onerror=alert(1)>", "=1+1", "a,\"b\" 'c'", "猫 #1 %20?", "two\nlines", " שלום", "x" * 150]
CLASSES = {"red": "<script>alert(1)</script>", "green": '=A1,"é"', "blue": "__proto__"}


class Site:
    def __init__(self, folder):
        self.root, self.labels, random = folder / "photos", folder / "labels.csv", np.random.default_rng(0)
        self.paths = [f"{STEMS[number % 7]}-{colour}-{number}.png" for colour in COLOURS for number in range(16)]
        for number, path in enumerate(self.paths):
            picture(self.root / path, path.split("-")[-2], number)
        features = np.eye(3, 8).repeat(16, axis=0) + 0.05 * random.standard_normal((48, 8))
        collection = Collection(self.root, [[path] for path in self.paths], features, LabelFile(self.labels))
        self.server, ready = Server(), threading.Event()
        self.thread = threading.Thread(target=self.server.run, args=[Session(collection), ready.set])
        self.thread.start()
        ready.wait()

    def stop(self):
        if self.thread.is_alive():
            self.server.stop()
            self.thread.join()

    def request(self, target, body=None):
        connection = http.client.HTTPConnection(self.server.origin.removeprefix("http://"))
        connection.request("GET" if body is None else "POST", target, body)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    @property
    def saved(self):
        """As `fit` reads them."""
        return Inventory.of(self.root, self.labels).labels


@pytest.fixture
def site(tmp_path):
    yield (site := Site(tmp_path))
    site.stop()


def test_the_server_is_on_loopback_and_does_nothing_without_its_token(site):
    assert [socket.getsockname()[0] for socket in site.server.sockets] == ["127.0.0.1"]
    body, token = json.dumps({"action": "label", "id": 0, "label": "cat"}), site.server.token
    for query in "", "?token=", "?token=%ff", f"?token={token[:-1]}":
        assert (site.request(f"/{query}").status, site.request(f"/ask{query}", body).status) == (403, 403)
    assert not site.labels.exists()
    assert site.request(f"/ask?token={token}", "{").status == 400
    assert site.request(f"/labels.csv?token={token}").status == 404
    assert "default-src 'none'" in site.request(f"/?token={token}").headers["Content-Security-Policy"]
    assert json.loads(site.request(f"/ask?token={token}", body).text)["label"] == "cat"
    assert site.saved == {site.paths[0]: "cat"}
    with pytest.raises(ReliaMatchError, match="another --port"):
        Server(site.server.sockets[0].getsockname()[1])


def test_the_address_on_the_browsers_command_line_works_once(site, monkeypatch):
    monkeypatch.setattr(webbrowser, "open", (opened := Queue()).put)
    site.server.open_browser()
    target = opened.get().removeprefix(site.server.origin)
    assert site.server.token not in target
    assert site.request(target).headers["Location"] == site.server.url
    assert site.request(target).status == 403


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not program:
        pytest.skip("needs Chromium or Chrome")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


class Tab:
    def __init__(self, browser, site, width=1200):
        self.page, self.troubles = browser.new_page(viewport={"width": width, "height": 800}), []
        self.page.on("pageerror", lambda error: self.troubles.append(error))
        self.page.on("dialog", lambda dialog: (self.troubles.append(dialog.message), dialog.dismiss()))
        self.page.goto(site.server.url)
        self.settle()

    def settle(self):
        self.page.wait_for_selector(".rm-view[aria-busy=false] .rm-stage :is(img, p:not(:empty))")

    def text(self, selector):
        return self.page.text_content(selector)

    @property
    def colour(self):
        return self.text(".rm-caption code").split("-")[-2]

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.settle()

    def name(self, text):
        self.press("n")
        self.page.keyboard.type(text)
        self.press("Enter")

    def label_rightly(self):
        names = self.page.locator(".rm-class bdi").all_text_contents()
        name = CLASSES[self.colour]
        self.press(str(names.index(name) + 1)) if name in names else self.name(name)


@pytest.fixture
def open_tab(browser, site):
    tabs = []
    yield lambda **options: tabs.append(Tab(browser, site, **options)) or tabs[-1]
    for tab in tabs:
        tab.page.close()
        assert tab.troubles == []


def test_labeling_by_keys_with_odd_names(site, open_tab):
    tab = open_tab()
    for _ in range(12):
        tab.label_rightly()
    assert tab.text(".rm-best bdi") == CLASSES[tab.colour]
    tab.press(*["Enter"] * 12)
    assert site.saved == {path: CLASSES[path.split("-")[-2]] for path in site.saved}
    assert len(site.saved) == 24
    assert tab.text(".rm-summary b") == "24 of 48 labeled"
    assert tab.page.locator(".rm-view script, .rm-view img:not([src^=data])[src]").count() == 0

    tab.press("u")  # back into the batch before
    wrong, right = tab.text(".rm-caption code"), CLASSES[tab.colour]
    assert len(site.saved) == 23
    tab.name(next(name for name in CLASSES.values() if name != right))
    tab.page.click("text=Look wrong")
    tab.settle()
    assert (tab.text(".rm-caption code"), tab.text(".rm-best bdi")) == (wrong, right)
    tab.press("Enter")
    assert tab.text(".rm-stage") == "No label looks wrong."
    assert site.saved == {path: CLASSES[path.split("-")[-2]] for path in site.saved}

    tab.page.click("text=Spot check")
    tab.settle()
    tab.press(*["Enter"] * 12)
    tab.page.wait_for_selector("text=About 100% right")


def test_skip_zoom_rename_and_a_refused_name_on_a_phone(site, open_tab):
    tab = open_tab(width=360)
    first = tab.text(".rm-caption code")
    tab.name("unlabeled")
    assert re.match("Not saved.*no label", tab.text(".rm-message"))
    assert tab.text(".rm-caption code") == first
    tab.press("s", "z")
    tab.page.wait_for_selector(".rm-lens[open] img")
    tab.press("z")
    assert not tab.page.is_visible(".rm-lens")
    tab.name("w" * 100)
    assert tab.page.locator("html").evaluate("page => page.scrollWidth") == 360

    tab.page.click(".rm-rename")
    tab.page.keyboard.type("cat")
    tab.press("Enter", "1")
    assert list(site.saved.values()) == ["cat", "cat"]
    tab.press("u", "Control+z")
    assert list(site.saved.values()) == ["w" * 100]
    tab.page.click("nav >> text=Skipped")
    tab.settle()
    assert tab.text(".rm-caption code") == first


def test_a_key_pressed_during_a_rename_never_brings_the_old_name_back(site, open_tab):
    tab, held = open_tab(), []
    tab.name("cta")
    tab.page.route(
        "**/ask*", lambda route: held.append(route) if "rename" in route.request.post_data else route.continue_()
    )
    tab.page.click(".rm-rename")
    tab.page.keyboard.type("cat")
    tab.page.keyboard.press("Enter")
    tab.page.keyboard.press("1")
    while not held:
        tab.page.wait_for_timeout(20)
    held[0].continue_()
    tab.settle()
    assert list(site.saved.values()) == ["cat"]


def test_a_second_tab_and_a_stopped_server_lose_nothing_in_silence(site, open_tab):
    first, second = open_tab(), open_tab()
    first.name("cat")
    second.name("dog")
    assert "'cat' elsewhere" in second.text(".rm-message")
    assert list(site.saved.values()) == ["cat"]
    second.name("dog")
    assert list(site.saved.values()) == ["dog"]

    site.stop()
    shown = first.text(".rm-caption code")
    first.press("1")
    assert first.text(".rm-message").startswith("Not saved. The server has stopped.")
    assert first.text(".rm-caption code") == shown


def test_nothing_in_the_report_is_cut_off_on_a_phone(browser, tmp_path):
    classes, backbone = {"w" * 60: "red", "green": "green", "blue": "blue"}, save_backbone(tmp_path / "net", depth=1)
    album(tmp_path / "photos" / "train", classes, labeled=4, unlabeled=2)
    picture(tmp_path / "photos/test/blue/1.png", "red", 99)
    result = photos.fit(tmp_path / "photos", out=tmp_path / "result", backbone=backbone, image_size=32, cache=tmp_path)
    page = browser.new_page()
    page.goto(result.report.as_uri())
    for width in 320, 700:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.eval_on_selector_all("html, .wide", "all => all.map(e => e.scrollWidth - e.clientWidth)") == [0] * 3
    page.close()
