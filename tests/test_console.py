"""The console, in Chromium."""

import re
import shutil
from contextlib import closing

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.builders import obx, order, pulse, result, seg, troponin
from tests.conftest import lacking
from tests.proxy import http_server
from tests.test_distress import history, visit
from tests.test_ileus import operate, run_until
from tests.ward import Ward
from wardwire.engine import tokens
from wardwire.engine.roster import Roster
from wardwire.engine.service import Service
from wardwire.web.server import Ports, serving

pytestmark = pytest.mark.xdist_group("console")
MARKUP = '<img src=x onerror="document.title=1"><b id="planted">x</b>'
PAGES = ("/", "/ward", "/bench", "/messages", "/deliveries", "/mappings", "/mappings/preview", "/models")


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        lacking("Chromium is needed for the console")
    with sync_playwright() as playwright, closing(playwright.chromium.launch(executable_path=chromium)) as launched:
        yield launched


def fill(ward):
    history(ward)
    operate(ward, person={"f5": MARKUP})
    run_until(ward, 12)
    ward.feed(12.1, pulse(12.1, 135, "C", drawn=9), visit(0, person={"f5": MARKUP}), MARKUP.encode())
    ward.feed(12.2, *(result(12.2, obx(4 + it / 10, "K1^Potassium^L"), filler=f"K{it}") for it in range(5)))
    ward.feed(
        12.3,
        result(
            12.3,
            obx(MARKUP, f"{MARKUP}^{MARKUP}", MARKUP, kind="ST"),
            seg("NTE", f3=MARKUP),
            control_id=MARKUP,
            sender=f"{MARKUP}|X",
        ),
    )
    ward.feed(12.4, troponin(10, 90, patient="2002"), order(12.4, patient="2002", extra=[f"SPM|1|{MARKUP}"]))


@pytest.fixture
def console(tmp_path, monkeypatch):
    """A ward with something on every page, its address, and tokens."""
    with closing(Ward(tmp_path / "site", "[models.dilution]\non_board = []")) as ward:
        fill(ward)
        monkeypatch.setattr(ward.site, "now", lambda _: ward.clock.now())
        holders = (tokens.Holder("ops", "operator", True), tokens.Holder("nurse", "viewer"))
        made = {it.name: tokens.add(ward.site, it) for it in holders}
        with serving(Service(ward.site, ward.clock), Ports(0, 0)) as ports:
            yield ward, f"http://127.0.0.1:{ports.http}", made


@pytest.fixture
def page(browser, console):
    with closing(browser.new_context(base_url=console[1])) as context:
        (opened := context.new_page()).goto("/")
        expect(opened.get_by_label("Token")).to_be_focused()
        opened.keyboard.type(console[2]["ops"])
        opened.keyboard.press("Enter")
        expect(opened.get_by_role("heading", name="Overview")).to_be_visible()
        yield opened


def test_signing_in_and_out(page, console):
    (cookie,) = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"], console[2]["ops"] in cookie["value"]) == (True, "Strict", False)
    page.get_by_role("button", name="Sign out").click()
    page.get_by_label("Token").fill("ww_guess")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not a viewer's")
    assert page.goto("/ward").status == 401


def test_from_a_score_to_its_source_message_by_keyboard(page):
    def follow(link):
        while not link.first.evaluate("it => it === document.activeElement"):
            page.keyboard.press("Tab")
        with page.expect_navigation():
            page.keyboard.press("Enter")

    follow(page.get_by_role("link", name="Ward list"))
    follow(page.get_by_role("link", name="ileus"))
    follow(page.get_by_role("link", name=re.compile(r"\d%")))
    expect(page.get_by_text("Worked out again: the same").first).to_be_visible()
    follow(page.get_by_role("row").filter(has_text="ORU^R01").get_by_role("link"))
    expect(page.get_by_role("row", name=re.compile(r"OBX\[1\]-5 Observation value \d+"))).to_be_visible()
    expect(page.get_by_role("row", name=re.compile("observation 8867-4 heart rate"))).to_be_visible()


def test_a_correction_is_visible_and_absent_as_known_before_it(page):
    page.goto("/patient?id=GENHOSP|1001")
    expect(page.get_by_role("row", name="heart rate 80 /min 135 /min")).to_be_visible()
    page.get_by_label("As known at").fill("2026-03-01T11:00")
    page.get_by_role("button", name="Show").click()
    expect(page.get_by_text("as it was known at 2026-03-01 11:00")).to_be_visible()
    expect(page.get_by_role("heading", name="Corrections")).to_have_count(0)
    expect(page.locator("figcaption", has_text="heart rate")).to_contain_text("80 /min")


def test_mapping_an_unmapped_code(page, console):
    page.goto("/mappings")
    page.get_by_label("Concept for K1").fill("potasium")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("did you mean potassium")
    page.goto("/mappings")
    page.get_by_role("row", name=re.compile("Potassium")).get_by_role("button", name="Approve").click()
    page.get_by_role("link", name="Preview them").click()
    expect(page.get_by_role("row", name=re.compile("Potassium K1 5 unmapped potassium"))).to_be_visible()
    assert console[0].timeline().series("potassium") == ()
    page.get_by_role("button", name="Apply").click()
    expect(page.get_by_role("heading", name="Mappings", exact=True)).to_be_visible()
    assert len(console[0].timeline().series("potassium")) == 5


def test_confirming_a_manual_dilution_and_stopping_a_model(page, console):
    page.goto("/bench")
    page.get_by_role("button", name="Confirm done").click()
    expect(page.get_by_text("There is nothing to do.")).to_be_visible()
    assert console[0].decisions()[-1].result.rationale.startswith("Diluted 1:5 by hand, by ops.")
    page.goto("/models")
    page.get_by_role("button", name="Stop ileus now").click()
    expect(page.locator("#ileus h2")).to_contain_text("STOPPED")
    assert (Roster(console[0].site).state("ileus").mode, Roster(console[0].site).state("ileus").account) == (
        "stopped",
        "ops",
    )


def test_markup_shows_as_text_and_nothing_is_fetched_from_elsewhere(page, console):
    ward, fetched, shown = console[0], set(), 0
    page.on("request", lambda request: fetched.add(request.url.removeprefix(console[1])[0]))
    entries = (f"/messages/{it}" for it in range(1, ward.status()["received"] + 1))
    for path in (
        *PAGES,
        "/ward?model=ileus",
        "/patient?id=GENHOSP|1001",
        f"/results/{ward.decisions()[-1].id}",
        f"/messages?q={MARKUP}",
        *entries,
    ):
        assert page.goto(path).status == 200, path
        assert page.locator("#planted, img, script").count() == 0, path
        shown += MARKUP in page.inner_text("body")
    assert (shown >= 8, fetched) == (True, {"/"})


def test_a_form_on_another_origin_changes_nothing_even_with_the_session(page, console):
    form = f'<form method="post" action="{console[1]}/models/ileus/stop"><button>Go</button></form>'
    with http_server(lambda *_: (200, {"Content-Type": "text/html"}, form.encode())) as other:
        page.goto(other)
        page.get_by_role("button").click()
        expect(page.get_by_role("alert")).to_contain_text("another origin")
    assert Roster(console[0].site).state("ileus").mode == "live"


def test_distress_results_need_their_own_permission(console):
    ward, url, made = console
    secret = next(it for it in ward.decisions() if it.model == "distress")
    for name, may in (("ops", True), ("nurse", False)):
        with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {made[name]}"}) as http:
            assert http.get(f"/results/{secret.id}").is_success == may
            for path in ("/ward?model=distress", "/patient?id=GENHOSP|1001"):
                assert (secret.id in (text := http.get(path).text), "distress" in text) == (may, may)


def test_an_empty_production_site_and_shadow_results_say_what_they_are(make_ward, monkeypatch):
    ward = make_ward(is_test=False)
    monkeypatch.setattr(ward.site, "now", lambda _: ward.clock.now())
    headers = {"Authorization": f"Bearer {tokens.add(ward.site, tokens.Holder('nurse', 'viewer'))}"}
    for is_empty in (True, False):
        with (
            serving(Service(ward.site, ward.clock), Ports(0, 0)) as ports,
            httpx.Client(base_url=f"http://127.0.0.1:{ports.http}", headers=headers) as http,
        ):
            pages = [http.get(path).raise_for_status().text for path in (*PAGES, "/ward?model=ileus")]
        assert ("SHADOW, not sent" in pages[-1], any("TEST" in it or "Stop ileus" in it for it in pages)) == (
            not is_empty,
            False,
        )
        operate(ward)
        run_until(ward, 4)


def test_an_open_test_site_answers_only_to_a_loopback_name(ward):
    with serving(Service(ward.site, ward.clock), Ports(0, 0)) as ports:
        found = [
            httpx.get(f"http://127.0.0.1:{ports.http}/", headers={"Host": it}).status_code
            for it in ("localhost", "page.example")
        ]
    assert found == [200, 401]
