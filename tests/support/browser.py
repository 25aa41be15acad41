"""The system's Chromium and Firefox, restricted to local files and loopback."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.cameras import TIMEOUT_S, wait_until

OTHER_SITE = "other-site.test"
"""A second host name that Chromium resolves to loopback."""
PLOT_LIST = "plot_id,row,column,seed_name\n0101,1,1,Duke\n=1+1,1,2,<img src=x>\nÅ-3,1,3,Legacy\n"
_OFFLINE_FIREFOX_PREFERENCES = {
    "network.proxy.type": 0,
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "dom.push.connection.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "browser.region.network.url": "",
    "toolkit.telemetry.enabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
}


@contextmanager
def launch_chromium():
    """Yield `open_page(width, height)`, a context manager for Playwright pages. Narrow pages emulate a phone."""
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=1000 * TIMEOUT_S)
    resolver_rules = f"--host-resolver-rules=MAP {OTHER_SITE} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program,
            args=["--disable-gpu", "--no-proxy-server", "--disable-background-networking", resolver_rules],
        )

        @contextmanager
        def open_page(width=390, height=720):
            is_phone = width < 700
            context = browser.new_context(
                viewport={"width": width, "height": height}, is_mobile=is_phone, has_touch=is_phone
            )
            context.set_default_timeout(1000 * TIMEOUT_S)
            page, errors = context.new_page(), []
            page.on("pageerror", lambda error: errors.append(error))
            try:
                yield page
            finally:
                context.close()
            assert not errors

        yield open_page
        browser.close()


@contextmanager
def launch_firefox():
    """Like `launch_chromium`, for one `FirefoxPage` at a time. Playwright cannot drive a stock Firefox."""
    program, driver = shutil.which("firefox-esr") or shutil.which("firefox"), shutil.which("geckodriver")
    if not program or not driver:
        pytest.skip("Firefox or geckodriver is not installed")
    from selenium import webdriver

    options = webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = program, True
    options.add_argument("-headless")
    options.preferences.update(_OFFLINE_FIREFOX_PREFERENCES)
    with webdriver.Firefox(options, webdriver.FirefoxService(driver)) as browser:
        errors = []
        browser.script.add_javascript_error_handler(lambda error: errors.append(error.text))

        @contextmanager
        def open_page(width=390, height=720):
            errors.clear()
            page = FirefoxPage(browser)
            page.set_viewport_size({"width": width, "height": height})
            yield page
            page.goto("about:blank")
            assert not errors

        yield open_page


BROWSERS = {"chromium": launch_chromium, "firefox": launch_firefox}


class FirefoxPage:
    """The methods of Playwright's `Page` that take CSS selectors, so that one test can run in both browsers."""

    def __init__(self, browser):
        self._browser = browser

    def goto(self, url):
        self._browser.get(url)

    def set_viewport_size(self, size):
        self._browser.browsing_context.set_viewport(context=self._browser.current_window_handle, viewport=size)

    def evaluate(self, function, argument=None):
        return self._browser.execute_script(f"return ({function})(arguments[0])", argument)

    def wait_for_function(self, function, arg=None):
        wait_until(lambda: self.evaluate(function, arg))

    def click(self, selector):
        self._retry_on_element(selector, lambda element: element.is_enabled() and (element.click() or True))

    def fill(self, selector, text):
        self._retry_on_element(selector, lambda element: element.clear() or element.send_keys(text) or True)

    def press(self, selector, key):
        from selenium.webdriver import Keys

        self._retry_on_element(selector, lambda element: element.send_keys(getattr(Keys, key.upper())) or True)

    def select_option(self, selector, value):
        from selenium.webdriver.support.select import Select

        self._retry_on_element(selector, lambda element: Select(element).select_by_value(value) or True)

    def set_input_files(self, selector, path):
        self._browser.find_element("css selector", selector).send_keys(str(path))

    def inner_text(self, selector):
        self.wait_for_function("(selector) => !!document.querySelector(selector)", selector)
        return self.evaluate("(selector) => document.querySelector(selector).innerText", selector)

    def screenshot(self, path):
        self._browser.save_screenshot(str(path))

    def _retry_on_element(self, selector, action):
        """Retry until the element exists and `action(element)` succeeds."""
        from selenium.common import exceptions

        def try_action():
            try:
                return action(self._browser.find_element("css selector", selector))
            except (
                exceptions.NoSuchElementException,
                exceptions.StaleElementReferenceException,
                exceptions.ElementNotInteractableException,
                exceptions.ElementClickInterceptedException,
            ):
                return False

        wait_until(try_action)


def get_texts(page, selector):
    texts = page.evaluate(
        "(css) => [...document.querySelectorAll(css)].map((element) => element.innerText ?? element.textContent)",
        selector,
    )
    return [" ".join(text.split()) for text in texts]


def print_pages(page):
    """Print `page` on A4, and return the text of each sheet with single spaces."""
    import pypdfium2 as pdfium

    document = pdfium.PdfDocument(page.pdf(format="A4"))
    return [" ".join(sheet.get_textpage().get_text_bounded().split()) for sheet in document]


def wait_for_text(page, selector, text):
    """Wait until a visible element that matches `selector` contains `text`. Works in both browsers."""
    page.wait_for_function(
        """([selector, text]) => [...document.querySelectorAll(selector)].some(
            (node) => node.checkVisibility() && node.innerText.includes(text))""",
        arg=[selector, text],
    )


@contextmanager
def open_phone_page():
    with launch_chromium() as open_page, open_page() as page:
        yield page


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def capture_still(page, label="Capture"):
    """Click `label`, and return the berry count shown for the saved still."""
    click_button(page, label)
    expect(page.locator("#badge")).to_contain_text("Saved")
    return int(page.locator("#berries").inner_text())
