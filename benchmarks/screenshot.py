"""Save the top of a report's section as a PNG, for the README and the manual. Needs Chromium on the PATH.

python -m benchmarks.screenshot out/report.html docs/scorecard.png --cards 3
python -m benchmarks.screenshot out/report.html docs/report.png --cards 1 --summary
"""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

VIEWPORT_WIDTH, PADDING = 1200, 12  # In pixels. From 1,100, a table stands beside its curve.


def save_screenshot(report: Path, output: Path, card_count: int, has_summary: bool) -> None:
    """Capture the first `card_count` columns' tables and curves and, if `has_summary`, everything above them."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium") or shutil.which("chromium-browser")
        )
        page = browser.new_page(viewport={"width": VIEWPORT_WIDTH, "height": 800}, device_scale_factor=1.5)
        page.goto(report.resolve().as_uri())
        cards = page.locator(".main-effect").all()[:card_count]
        if not cards:
            raise SystemExit(f"{report} has no scorecard.")
        first, last = cards[0].bounding_box(), cards[-1].bounding_box()
        assert first and last
        top = 0 if has_summary else first["y"]
        height = last["y"] + last["height"] + PADDING - top
        page.screenshot(path=output, full_page=True, clip={"x": 0, "y": top, "width": VIEWPORT_WIDTH, "height": height})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--cards", type=int, default=3, help="the number of columns to show")
    parser.add_argument("--summary", action="store_true", help="start at the top of the page")
    options = parser.parse_args()
    save_screenshot(options.report, options.output, options.cards, options.summary)


if __name__ == "__main__":
    main()
