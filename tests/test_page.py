"""The report's page, in a real browser."""

import json
import os
import shutil
from pathlib import Path

import pytest
import tiny
from selenium import webdriver
from selenium.webdriver.support.select import Select

HOSTILE = "</td></table><script>document.title = 1</script><img src=x onerror=alert(1)>{{ 7 * 7 }}"
QUIET = "--headless --disable-gpu --disable-quic --no-first-run"
QUIET += " --disable-background-networking --disable-component-update --disable-sync"


@pytest.fixture
def browser(tmp_path):
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("there is no chromium with its chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [
        *QUIET.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        *["--no-sandbox"] * is_root,
    ]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def test_the_page_stands_alone_sorts_by_any_judge_and_keeps_text_as_text(browser, cli, task):
    cli("train --steps 200 --out run --task", task)
    rows = list(map(json.loads, Path("run/after.jsonl").read_text().splitlines()))
    rows[0] |= {"response": HOSTILE, "reasons": {"goodness": HOSTILE}}
    Path("run/after.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cli("report run")
    browser.get(Path(shutil.move("run/report.html", "alone.html")).resolve().as_uri())

    def each(selector, expression):
        return browser.execute_script(
            f"return [...document.querySelectorAll(arguments[0])].map((e) => {expression})",
            selector,
        )

    assert browser.title == "Did the model get better?"
    assert "the model got better" in each(".verdict", "e.textContent")[0]
    assert len(widths := each("img", "e.naturalWidth")) == 7 and all(widths)
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert each(".pairs td:nth-child(3)", "e.textContent") == [row["response"] for row in rows]
    assert HOSTILE in each("small", "e.textContent")
    assert set(each(".pairs td:first-child", "e.textContent")) < set(tiny.PROMPTS)

    buttons = browser.find_elements("css selector", "th button")
    assert [b.text for b in buttons] == ["the score", "the reward", "goodness", "repetition"]
    buttons[3].click()
    scores = sorted(row["scores"]["repetition"] for row in rows)
    assert each(".pairs td:nth-child(7)", "+e.dataset.after") == scores[::-1] != scores
    buttons[3].click()
    assert each(".pairs td:nth-child(7)", "+e.dataset.after") == scores
    buttons[2].click()
    Select(browser.find_element("tag name", "select")).select_by_value("change")
    changes = each(".pairs td:nth-child(6)", "e.dataset.after - e.dataset.before")
    assert changes == sorted(changes, reverse=True) and len(set(changes)) > 2
    assert browser.get_log("browser") == []
