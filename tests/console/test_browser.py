"""The console in Chromium."""

import re
import shutil
from contextlib import closing
from datetime import timedelta

import pytest
from playwright.sync_api import expect, sync_playwright
from sqlalchemy.orm import Session

from examples.checkout.audit import audit
from examples.checkout.messages import OrderPlaced
from examples.checkout.models import CheckoutState, Order, Product
from examples.checkout.provider import Card, Provider
from examples.checkout.shop import create_app
from tests.console.desk import MARKUP, Opened
from tests.support.processes import wait_until

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed.")
    with sync_playwright() as playwright, closing(playwright.chromium.launch(executable_path=chromium)) as launched:
        yield launched


@pytest.fixture
def visit(browser, processes):
    """Starts a console and opens its link. Afterwards: no page complained, or asked any other server for anything."""
    complaints, requested, homes = [], [], []
    with closing(browser.new_context()) as context:
        page = context.new_page()
        page.on("console", lambda entry: complaints.append(entry.text))
        page.on("dialog", lambda dialog: complaints.append(dialog.message))
        page.on("request", lambda request: requested.append(request.url))

        def start(app, **env):
            console = processes.cli("--app", app, "console", "--port", "0", env=env)
            console.wait_for_output("token=", timeout=60)
            page.goto(re.search(r"http://\S+", console.output)[0])
            homes.append(page.url)
            return page, console

        yield start
    assert complaints == []
    assert [url for url in requested if not url.startswith(homes[0])] == []


def tab_to(page, target):
    for _ in range(40):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            assert target.evaluate("element => getComputedStyle(element).outlineStyle") == "solid"
            return
    pytest.fail(f"The keyboard does not reach {target}.")


def press_enter(page):
    with page.expect_navigation():
        page.keyboard.press("Enter")


def test_an_order_stuck_on_a_broken_provider_is_found_and_finished_by_keyboard(sqlite_url, visit):
    app = create_app(sqlite_url)
    provider = Provider(lambda: app.engine)
    app.create_tables()
    provider.set_broken(True)
    with Session(app.engine) as session, session.begin():
        session.add(Product(sku="mug", cents=850, received=5, available=5))
        session.flush()
        for id in (7, 8, 9):
            session.add(Order(id=id, sku="mug", quantity=1, cents=850, card=Card.GOOD))
            app.send(session, OrderPlaced(order_id=id))

    with closing(app), app.worker(poll_interval=timedelta(milliseconds=50)):
        page, console = visit("examples.checkout:app", CHECKOUT_URL=sqlite_url)
        wait_until(lambda: len(app.dead_letters.find()) == 3)
        page.reload()
        expect(page.get_by_role("link", name=re.compile("Dead letters 3"))).to_be_visible()

        tab_to(page, page.get_by_role("searchbox"))
        page.keyboard.type("7")
        press_enter(page)
        expect(page.locator("#diagnosis")).to_contain_text("Stuck. The payments.charge that it sent to payments")
        waiting = page.get_by_role("region", name="Waiting for")
        expect(waiting).to_contain_text("503: the payment provider is down")
        expect(waiting).to_contain_text("The timeout 'payment' (payments.overdue) falls due in 14 min")
        expect(page.get_by_role("region", name="State")).to_contain_text("paying")
        expect(page.get_by_role("img", name="The process of checkouts")).to_be_visible()

        provider.set_broken(False)
        tab_to(page, page.get_by_role("button", name="Replay"))
        press_enter(page)
        expect(page.get_by_role("status")).to_contain_text("1 dead letter replayed.")
        wait_until(lambda: app.sagas.get(CheckoutState, 7).is_completed)
        page.reload()
        expect(page.get_by_role("heading", level=1)).to_contain_text("7 completed")
        expect(page.get_by_role("region", name="Timeline")).to_contain_text("payments.captured")

        for role, name in [("link", "Dead letters"), ("link", "Replay 2…"), ("button", "Replay 2 dead letters")]:
            tab_to(page, page.get_by_role(role, name=name))
            press_enter(page)
        expect(page.get_by_role("main")).to_contain_text("There are no dead letters.")
        wait_until(lambda: audit(app.engine).is_clean, what=lambda: str(audit(app.engine)))
        assert audit(app.engine).orders == {"paid": 3}
    assert console.output.count("asked the console to replay") == 2


# The lowest contrast of any text on the page with what is behind it, by the formula of WCAG 2.
LOWEST_CONTRAST = """() => {
    const paint = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const light = colours => {
        for (const colour of colours) { paint.fillStyle = colour; paint.fillRect(0, 0, 1, 1); }
        const [r, g, b] = [...paint.getImageData(0, 0, 1, 1).data].map(v => v / 255)
            .map(v => v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = e => e ? [...behind(e.parentElement), getComputedStyle(e).backgroundColor] : [];
    const texts = [...document.body.querySelectorAll(":not(title, option)")]
        .filter(e => [...e.childNodes].some(node => node.nodeType === Node.TEXT_NODE && node.data.trim()));
    return Math.min(...texts.map(e => {
        const style = getComputedStyle(e);
        const ratio = light([e instanceof SVGElement ? style.fill : style.color]) / light(behind(e));
        return Math.max(ratio, 1 / ratio);
    }));
}"""


def test_pages_are_legible_in_light_and_dark_fit_a_phone_and_show_markup_as_text(desk, visit, tmp_path):
    desk.send(Opened(ticket=MARKUP, note=MARKUP * 5))
    (tmp_path / "shop.py").write_text(f"from tests.console.desk import Desk\napp = Desk({desk.url!r}).app")
    page, _ = visit("shop:app")
    home, letter = page.url, desk.app.dead_letters.find()[-1].id
    page.set_viewport_size({"width": 390, "height": 800})
    page.get_by_role("searchbox").fill(MARKUP)
    press_enter(page)
    expect(page.get_by_role("heading", level=1)).to_contain_text(MARKUP)
    paths = ["", "sagas", "dead-letters", f"dead-letter?id={letter}", "discard", "diagram"]
    for address in [page.url, *(home + path for path in paths)]:
        page.goto(address)
        assert page.evaluate("document.documentElement.scrollWidth") == 390, address
        assert page.locator("script, img").count() == 0
        backgrounds = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            assert page.evaluate(LOWEST_CONTRAST) >= 4.5, (address, scheme)
        assert len(backgrounds) == 2
