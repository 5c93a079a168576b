"""Drives the MLflow UI and the report in Chromium. Run it where a sweep over α has just finished.

It follows the steps of docs/sweeps.md, at 1280 and 390 pixels, and saves a screenshot of each.
"""

import argparse
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.error import URLError
from urllib.request import urlopen

from playwright.sync_api import expect, sync_playwright

from disrouter.cli import main as disrouter
from disrouter.tracking.connection import Connection
from disrouter.tracking.views import address_of_runs

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
UNFOLD = "document.querySelectorAll('details').forEach(part => part.open = true)"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--router", default="disrouter_calibrated")
    parser.add_argument("--out", type=Path, default=Path("report"))
    parser.add_argument("--chromium", default=shutil.which("chromium"))
    options = parser.parse_args()
    if not options.chromium:
        sys.exit("Install Chromium, or name it with --chromium.")
    disrouter(["report", f"out={options.out}"])
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright, mlflow_ui() as address:
        browser = playwright.chromium.launch(executable_path=options.chromium, args=OFFLINE)
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(60_000)
        try:
            check_report(page, options.out)
            check_mlflow(page, address, options.router, options.out)
        finally:
            page.screenshot(path=options.out / "last.png")
    print(f"The report and the MLflow UI work. Screenshots are in {options.out}")


def check_report(page, out):
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog.message))
    page.goto((out / "report.html").resolve().as_uri())
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        expect(page.locator("table").first).to_be_in_viewport()
        page.screenshot(path=out / f"report_first_{width}.png")
    page.evaluate(UNFOLD)
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    first = page.locator("#routes").inner_text() + page.locator("#question").inner_text()
    page.locator("#query").select_option(index=1)
    assert page.locator("#routes").inner_text() + page.locator("#question").inner_text() != first
    page.locator("#loss").select_option("answered_wrongly")
    assert all(
        "answered wrongly" in row for row in page.locator("#routes section").all_inner_texts()
    )
    page.screenshot(path=out / "report.png", full_page=True)
    page.goto("data:text/html,elsewhere")
    page.go_back()
    page.evaluate(UNFOLD)
    assert page.locator("#loss").input_value() in ("", "answered_wrongly")
    wrong = ["answered wrongly" in row for row in page.locator("#routes section").all_inner_texts()]
    assert all(wrong) == (page.locator("#loss").input_value() == "answered_wrongly")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.evaluate("document.querySelectorAll('.wide').forEach(box => box.scrollLeft = 9999)")
    names = page.locator("td:first-child")
    assert names.evaluate_all("cells => cells.every(cell => cell.getBoundingClientRect().x > 0)")
    page.screenshot(path=out / "report_narrow.png", full_page=True)
    page.set_viewport_size({"width": 1280, "height": 800})
    assert not problems, problems


def check_mlflow(page, address, router, out):
    connection = Connection(None, create=False)
    with connection.client() as client:
        routing = client.get_experiment_by_name("disrouter")
        experiments = [routing.experiment_id]
        jobs = client.search_runs(experiments, "tags.kind = 'job'", order_by=["start_time DESC"])
    sweep = jobs[0].data.tags["sweep"]
    jobs = [job for job in jobs if job.data.tags["sweep"] == sweep]
    experiment = f"{address}/#/experiments/{jobs[0].info.experiment_id}"
    page.goto(address + address_of_runs(routing))
    for name in ("accuracy", "cost", "utility"):
        expect(page.get_by_role("columnheader").filter(has_text=name).first).to_be_in_viewport()
    page.screenshot(path=out / "jobs_first.png")
    page.get_by_role("button", name="Close", exact=True).last.click()  # The assistant's panel.
    page.screenshot(path=out / "jobs.png")
    page.get_by_role("link", name=jobs[0].info.run_name).first.click()
    page.get_by_text("Show more", exact=True).first.click()
    expect(page.get_by_role("cell").filter(has_text="★").first).to_be_visible()
    page.screenshot(path=out / "job.png")

    page.goto("about:blank")
    page.goto(address + address_of_runs(routing))
    search = page.get_by_test_id("search-box")
    search.fill(f"params.router = '{router}' and tags.sweep = '{sweep}'")
    search.press("Enter")
    expect(page).to_have_url(re.compile("searchFilter=params"))
    page.get_by_role("button", name="Group by").click()
    page.get_by_role("menuitemcheckbox", name="router", exact=True).click()
    page.keyboard.press("Escape")
    short = router.removeprefix("disrouter_")
    rows = page.get_by_role("row").filter(has_text=re.compile(f"α=[\\d.]+ {short}"))
    expect(rows).to_have_count(len(jobs))
    expect(page.get_by_role("row").filter(has_text="Group: ")).to_have_count(1)
    for row in rows.all():
        row.get_by_role("checkbox").first.check()
    page.screenshot(path=out / "filtered.png")

    page.get_by_role("button", name="Compare", exact=True).click()
    expect(page.get_by_text(f"Comparing {len(jobs)} Runs")).to_be_visible()
    page.get_by_role("tab", name="Scatter Plot").click()
    for axis, name in enumerate(["alpha", "utility"]):
        page.get_by_role("tabpanel").get_by_role("combobox").nth(axis).click()
        page.get_by_role("option", name=name, exact=True).last.click()
    expect(page.locator(".xtitle")).to_have_text("alpha")
    expect(page.locator(".ytitle")).to_have_text("utility")
    page.screenshot(path=out / "compare.png")

    (drawn,) = (job for job in jobs if "figures" in job.data.tags)
    page.goto(f"{experiment}/runs/{drawn.info.run_id}/artifacts")
    page.get_by_text("figures", exact=True).first.click()
    page.get_by_text("frontier.png", exact=True).click()
    page.wait_for_function("[...document.images].some(image => image.naturalWidth > 700)")
    page.screenshot(path=out / "figure.png")


@contextmanager
def mlflow_ui():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "disrouter", "ui", f"port={port}"]
    server = subprocess.Popen(command, start_new_session=True, stdout=subprocess.DEVNULL)
    try:
        for _ in range(240):
            with suppress(URLError):
                urlopen(f"http://127.0.0.1:{port}/health").close()
                break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(server.pid, signal.SIGTERM)


if __name__ == "__main__":
    main()
