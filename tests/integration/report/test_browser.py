"""The report in real Chromium."""

import itertools
import re
from pathlib import Path

import pytest

from tests.unit.report import runs

FLAWS = Path(__file__).with_name("flaws.js").read_text()
# The least width of each layout, and a sheet of A4.
VIEWS = [(860, "screen"), (720, "screen"), (320, "screen"), (718, "print")]
CASES = [runs.large, runs.hostile, runs.small, runs.without_steps, runs.without_history, runs.waiting]


@pytest.mark.parametrize("case", CASES)
def test_it_loads_nothing_logs_nothing_and_nothing_overflows_or_overlaps(tab, case):
    page = tab.open(case)
    for width, media in VIEWS if case in (runs.large, runs.hostile) else [(320, "screen")]:
        tab.show(width, media)
        assert page.evaluate(FLAWS) == [], (width, media)
    assert (tab.requests, tab.complaints) == ([page.url], [])
    assert page.evaluate("[...document.links].filter(link => !document.querySelector(link.hash)).length") == 0


def test_text_from_a_job_stays_text(tab):
    page = tab.open(runs.hostile)
    assert page.locator("script, img, link[rel=stylesheet], [onerror]").count() == 0
    for place in (".reason", "#scores table", "#incident-1 .where", "#incident-1 pre"):
        assert runs.HOSTILE in page.inner_text(place)
    assert r"\x1b]0;title\x07\u202edesrever\x00\ud800" in page.inner_text("#incident-1 pre")
    assert "\u202e" not in page.content()


def test_the_policy_would_stop_markup_that_got_through(tab):
    page = tab.open(runs.unseen)
    refused = page.evaluate(
        """() => new Promise(resolve => {
            const refused = new Set();
            document.addEventListener("securitypolicyviolation", event => {
                if (refused.add(event.effectiveDirective).size === 3) resolve([...refused]);
            });
            document.body.insertAdjacentHTML("beforeend", '<img src=a.png onerror="window.ran = 1"><style>*{}</style>');
        })"""
    )
    assert set(refused) == {"img-src", "script-src-attr", "style-src-elem"}
    assert page.evaluate("window.ran") is None


def test_marks_lead_to_their_incidents_and_unfold_them(tab):
    page = tab.open(runs.large)
    assert page.locator("script").count() == 0
    for width, name, index in ((1200, "wide", 1), (360, "narrow", 0)):
        tab.show(width)
        marks = page.eval_on_selector_all(
            f".lane .{name} a",
            """marks => marks.map(mark => {
                const incident = document.querySelector(mark.getAttribute("href"));
                const isRight = mark.closest(".lane").classList.contains(incident.className)
                    && mark.firstChild.textContent.includes(incident.querySelector("time").textContent);
                return isRight ? Number(mark.querySelector("text")?.textContent ?? 1) : NaN;
            })""",
        )
        assert sum(marks) == page.locator("details").count() == 200
        mark = page.locator(f".lane.hang .{name} a").nth(index)
        evidence = page.locator(f"{mark.get_attribute('href')} pre")
        is_shown = "pre => pre.checkVisibility() && pre.getBoundingClientRect().top < innerHeight"
        assert not evidence.evaluate("pre => pre.checkVisibility()")
        mark.click()
        assert evidence.evaluate(is_shown)
        assert page.locator("details:target").bounding_box()["y"] >= 0


@pytest.mark.parametrize(("media", "scheme"), [("screen", "light"), ("screen", "dark"), ("print", "dark")])
def test_text_and_scores_can_be_read_by_lightness_alone(tab, media, scheme):
    page = tab.open(runs.small)
    tab.show(1200, media, scheme)

    def lightness(selector, style):
        colours = page.eval_on_selector_all(selector, f"all => all.map(each => getComputedStyle(each).{style})")
        return [luminance(colour) for colour in colours]

    papers = lightness("body, .cards section", "backgroundColor")
    assert (papers[0] < 0.5) == ((media, scheme) == ("screen", "dark"))
    inks = lightness("p, a, dt, .standing", "color") + lightness("svg text", "fill")
    assert min(contrast(ink, paper) for ink in inks for paper in papers) >= 4.5
    shades = lightness("#scores .legend [class^=shade]", "backgroundColor")
    assert sorted(shades) in (shades, shades[::-1])
    assert min(itertools.starmap(contrast, itertools.pairwise(shades))) >= 1.25


def luminance(colour):
    """As WCAG defines it, like `contrast`."""
    shares = [int(each) / 255 for each in re.findall(r"\d+", colour)]
    red, green, blue = (each / 12.92 if each <= 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in shares)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def contrast(one, other):
    return (max(one, other) + 0.05) / (min(one, other) + 0.05)
