"""End-to-end dashboard test: LINK is from `hansa web`, and job output goes to DIRECTORY."""

import shutil
import sys

from playwright.sync_api import Page, expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)>"


def submit_follow_and_delete_job(page: Page, directory: str) -> None:
    page.get_by_role("button", name="Submit").press("Enter")
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Script").fill(f"echo '{MARKUP}'; sleep 600")
    dialog.get_by_label("Directory").fill(directory)
    dialog.get_by_label("Queue").fill("nowhere")
    dialog.get_by_role("button", name="Submit").click()
    expect(dialog.get_by_role("alert")).to_contain_text("Unknown queue nowhere")
    dialog.get_by_label("Queue").fill("grid")
    dialog.get_by_label("Queue").press("Enter")

    expect(page.locator("#exec-site")).to_have_text("site2")
    expect(page.locator("#output")).to_contain_text(MARKUP)
    expect(page.locator("main")).to_contain_text("started on site2-n1 at site2")

    page.get_by_role("link", name="Grid").click()
    expect(page.locator(".flow title")).to_have_text("site2 runs 1 job of site1")
    page.get_by_role("link", name="Jobs").click()
    page.get_by_label("Runs at").fill("site2")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name="2.site1").click()

    page.get_by_role("button", name="Delete").click()
    dialog.get_by_role("button", name="Delete").click()
    expect(page.locator(".heading .badge")).to_have_text("exit 271")
    expect(page.locator("#output")).to_contain_text(MARKUP)


def drain_node(page: Page) -> None:
    page.get_by_role("link", name="Site", exact=True).click()
    page.get_by_role("button", name="Drain: site1-n1").click()
    page.get_by_label("Reason").fill("<i>fan</i>")
    page.get_by_label("Reason").press("Enter")
    page.get_by_role("link", name="Findings").first.click()
    expect(page.locator(".findings")).to_contain_text("is drained: <i>fan</i>")
    expect(page.locator("main img, main i")).to_have_count(0)


def main(link: str, directory: str) -> None:
    expect.set_options(timeout=60_000)
    page_errors: list[str] = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: page_errors.append(str(error)))
        page.goto(link)
        expect(page.get_by_role("button", name="Sign out")).to_be_visible()
        submit_follow_and_delete_job(page, directory)
        drain_node(page)

        second_session = browser.new_page()
        second_session.goto(link)
        expect(second_session.get_by_role("status")).to_contain_text("has been used")
        expect(second_session.get_by_role("heading", name="Sign in")).to_be_visible()

        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert not page_errors, page_errors


if __name__ == "__main__":
    main(*sys.argv[1:])
