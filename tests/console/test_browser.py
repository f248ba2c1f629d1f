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
from relayer_sagas.operations import Operations
from tests.console.desk import MARKUP, Opened
from tests.operations.invoices import Happened, Invoicing
from tests.operations.shop import Event, Shop
from tests.support.processes import wait_until

pytestmark = pytest.mark.timeout(300)

REFUSAL = re.compile(r"responded with a status of 40[049]")  # which Chromium logs for a form that comes back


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
        page.on("console", lambda entry: REFUSAL.search(entry.text) or complaints.append(entry.text))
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


def billing_shop(url):
    shop = Shop(url)
    shop.app.consumer("invoices").saga(Invoicing()).build()
    return shop


@pytest.fixture(params=[1280, 390], ids=["desktop", "phone"])
def billing(request, sqlite_url, visit, tmp_path):
    """A shop whose `page` is open, and whose `look(name)` checks that it fits and leaves a screenshot."""
    shop = billing_shop(sqlite_url)
    with closing(shop.app):
        shop.app.create_tables()
        (tmp_path / "shop.py").write_text(
            f"from {__name__} import billing_shop\napp = billing_shop({sqlite_url!r}).app"
        )
        shop.page = page = visit("shop:app")[0]
        page.set_viewport_size({"width": request.param, "height": 800})

        def look(name):
            page.screenshot(path=tmp_path / f"{name}.png", full_page=True)
            assert page.evaluate("document.documentElement.scrollWidth") == request.param, name
            assert page.evaluate(LOWEST_CONTRAST) >= 4.5, name

        shop.home, shop.look = page.url, look
        yield shop


def click_twice(page, button):
    """The second click comes before the first is answered, so the browser shows only the second answer."""
    held = []

    def hold(route):
        if route.request.method == "POST" and not held:
            held.append(route.fetch(max_redirects=0))  # the server acts on it, and the page never hears
            route.abort("aborted")
        else:
            route.continue_()

    page.route("**/*", hold)
    with page.expect_event("requestfailed"):
        button.click(no_wait_after=True)
    page.unroute("**/*")
    with page.expect_navigation():
        button.click()


REPAIRS = {
    "edit": ("Edit…", "Save the changes", "Edited."),
    "fire": ("Fire reminder now", "Fire it now", "Fired."),
    "complete": ("Complete…", "Complete this saga", "Completed."),
    "reject": ("Reject…", "Reject this saga", "Rejected."),
    "erase": ("Erase…", "Erase this saga", "The saga is erased."),
}


def test_each_repair_survives_a_stale_form_a_double_click_and_the_back_button(billing):
    page, operations = billing.page, Operations(billing.app)
    for key, (verb, (link, label, said)) in enumerate(REPAIRS.items()):
        billing.run(Happened(key))
        page.goto(f"{billing.home}saga?name=invoices&key={key}")
        page.get_by_role("link", name=link).click()
        button = page.get_by_role("button", name=label)

        def fill(verb=verb):
            if verb == "edit":
                page.get_by_label("total").fill("19.90")
            page.get_by_role("checkbox").check() if verb == "erase" else page.get_by_label("Reason").fill("ticket 12")

        fill()
        operations.edit("invoices", key, {"note": "moved on"}, "meanwhile")
        button.click()
        expect(page.get_by_role("alert")).to_contain_text("The saga moved on")
        billing.look(f"{verb}-stale")

        page.goto(page.url)
        fill()
        click_twice(page, button)
        expect(page.get_by_role("status")).to_contain_text(said)
        billing.look(f"{verb}-done")
        entries = billing.count("relayer_history")
        assert verb == "erase" or len(operations.saga("invoices", key).history) == 3

        page.go_back()
        assert billing.count("relayer_history") == entries
        if verb in ("complete", "reject"):
            expect(page.get_by_role("heading", level=1)).to_have_text(f"Nothing to {verb}")
        elif verb == "edit":
            expect(page.get_by_role("main")).to_contain_text("Version 3")


def test_dead_letters_survive_a_double_click_and_a_diagram_shows_whole(billing):
    page = billing.page
    billing.broken.add("provider")
    billing.run(*(Event(key, "charge") for key in range(3)), Event(0, "reject"), Event(1, "wait"), tenant="acme")
    page.goto(f"{billing.home}dead-letters")
    billing.look("dead-letters")
    for link, label, said in [
        ("Replay 3…", "Replay 2", "2 dead letters replayed"),
        ("Discard…", "Discard 1", "1 dead"),
    ]:
        page.get_by_role("link", name=link).first.click()
        billing.look(label)
        click_twice(page, page.get_by_role("button", name=label))
        expect(page.get_by_role("status")).to_contain_text(said)
    page.goto(f"{billing.home}diagram?name=orders")
    billing.look("diagram")
    box = page.get_by_role("img", name="The process of orders").bounding_box()
    assert 0 <= box["x"] < box["x"] + box["width"] <= page.viewport_size["width"]
