"""Times the dashboard in a browser: LINK is from `hansa web`, and each PAGE is what follows `#/`.

For each page it prints the seconds from navigation to paint.
"""

import shutil
import statistics
import sys

from playwright.sync_api import sync_playwright

RUN_COUNT = 5
# Loaded between measurements: the page of a nonexistent job is cheap to render.
RESET_PAGE = "job/0"
MEASURE_NAVIGATION_JS = """async (page) => {
  const [name, id = ""] = page.split("?")[0].split("/");
  const startTime = performance.now();
  location.hash = `#/${page}`;
  do await new Promise(requestAnimationFrame);
  while (document.querySelector(".page").dataset.key !== `${name}/${id}`);
  await new Promise(setTimeout);
  return (performance.now() - startTime) / 1000;
}"""


def main(link: str, *pages: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
        tab = browser.new_page()
        tab.goto(link)
        tab.get_by_role("button", name="Sign out").wait_for()
        for page in pages:
            durations = []
            for _ in range(RUN_COUNT):
                tab.evaluate(MEASURE_NAVIGATION_JS, RESET_PAGE)
                durations.append(tab.evaluate(MEASURE_NAVIGATION_JS, page))
                assert "This cannot be shown" not in tab.inner_text("main"), page
            print(statistics.median(durations))


if __name__ == "__main__":
    main(*sys.argv[1:])
