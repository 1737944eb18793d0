import pytest

from tests.handmade import handmade
from tests.server.test_server import jpeg, serving, wait_for

TOKEN = "sésame 台"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(handmade(tmp_path_factory.mktemp("served") / "model"), token=TOKEN) as instance:
        yield instance


@pytest.fixture
def page(browser, server):
    """The browser logs each refused request as a console error, so only the page's own errors fail these tests."""
    page, errors = browser.new_page(viewport={"width": 390, "height": 720}), []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(server.url)
    yield page
    page.close()
    assert not errors


def choose(page, **contents):
    files = [{"name": name, "mimeType": "image/jpeg", "buffer": content} for name, content in contents.items()]
    page.set_input_files("#files", files)


def enter(page, token):
    page.fill("#token", token)
    page.press("#token", "Enter")


def cards(page):
    page.wait_for_selector("text=The server keeps none")
    return page.locator("figure").all_inner_texts()


def test_the_page_asks_for_the_token_and_takes_a_padded_accented_one(page):
    choose(page, first=jpeg(1, "green"))
    page.wait_for_selector("[role=alert]:text('Enter the token.')")
    enter(page, "sesame")
    page.wait_for_selector("[role=alert]:text('That token is wrong.')")
    enter(page, f"  {TOKEN} ")
    assert cards(page)[0].startswith("colour: green")
    assert page.is_hidden("[role=alert]")


def test_a_failed_upload_clears_the_cards_and_the_same_files_can_be_chosen_again(page, tmp_path):
    enter(page, TOKEN)
    choose(page, first=jpeg(1, "green"))
    cards(page)
    (tmp_path / "second.jpg").write_bytes(jpeg(2, "blue"))
    page.route("**/predict", lambda route: route.abort(), times=1)
    page.set_input_files("#files", tmp_path / "second.jpg")
    page.wait_for_selector("[role=alert]:has-text('The upload failed')")
    assert not page.locator("figure").count()
    assert not page.input_value("#files")
    page.route("**/predict", lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"), times=1)
    page.set_input_files("#files", tmp_path / "second.jpg")
    page.wait_for_selector("[role=alert]:has-text('status 502')")
    page.set_input_files("#files", tmp_path / "second.jpg")
    assert cards(page)[0].startswith("colour: blue")


def test_a_slow_upload_never_replaces_a_newer_one(page):
    held = []
    page.route("**/predict", lambda route: held.append(route), times=1)
    enter(page, TOKEN)
    choose(page, slow=jpeg(1, "green"))
    wait_for(lambda: page.wait_for_timeout(5) or held)
    choose(page, quick=jpeg(2, "blue"))
    shown = cards(page)
    held[0].fulfill(json={"predictions": [{"colour": "green", "colour_confidence": 1}]})
    page.wait_for_timeout(100)
    assert cards(page) == shown
    assert [card.split("\n")[-1] for card in shown] == ["quick"]
    assert page.is_hidden("[role=alert]")


def test_a_dropped_folder_is_labelled_in_several_requests_with_tidy_cards(page, tmp_path):
    (tmp_path / "inner").mkdir()
    for number in range(33):
        (tmp_path / f"inner/{number}.jpg").write_bytes(jpeg(number, "blue"))
    (tmp_path / f"{'a' * 90}.heic").write_bytes(b"no picture that a browser could show")
    (tmp_path / "notes.txt").write_text("no image")
    enter(page, TOKEN)
    session = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        data = {"items": [], "files": [str(tmp_path)], "dragOperationsMask": 1}
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 100, "y": 30, "data": data})
    assert [card.split("\n")[-1] for card in cards(page)[1:]] == [f"{number}.jpg" for number in range(33)]
    page.wait_for_selector("figure:first-child >> text=No preview")
    assert page.evaluate("[...document.querySelectorAll('figure')].every(card => card.scrollWidth <= card.clientWidth)")
