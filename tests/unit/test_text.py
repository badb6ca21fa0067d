import unicodedata

import pytest
from hypothesis import given, strategies

from rtj.text import duration, listing, plural, safe


@given(
    strategies.text(strategies.characters(categories=["Cc", "Cf", "Cs", "Zl", "Zp"]) | strategies.sampled_from("[m"))
)
def test_nothing_is_left_for_a_terminal_to_act_on(text):
    for character in safe(text):
        assert character in "\n\t" or unicodedata.category(character) not in ("Cc", "Cs", "Zl", "Zp")
        assert unicodedata.bidirectional(character) not in ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI")


def test_colours_go_and_other_text_stays():
    assert safe("\x1b[1;31mgrößer\x1b[0m\t損失 [red]\r\n\x1b[2J") == "größer\t損失 [red]\n\\x1b[2J"


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (-1, "0 s"),
        (0.254, "0.25 s"),
        (9.97, "10 s"),
        (59.6, "1 min"),
        (185, "3 min 5 s"),
        (3599.8, "1 h"),
        (1e5, "1 d 4 h"),
    ],
)
def test_durations(seconds, words):
    assert duration(seconds) == words


def test_lists_and_plurals():
    assert listing(list("abc"), "or") == "a, b or c"
    assert listing(list("abcdefgh")) == "a, b, c, d, e and 3 more"
    assert [plural(1, "pod"), plural(1024, "more node")] == ["1 pod", "1,024 more nodes"]
