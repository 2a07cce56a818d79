import random

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from flows.ingest.tables import cells, times

ASCII_CHARACTERS = [chr(code) for code in range(128)]


@pytest.mark.parametrize("pattern", [r"^\pL$", r"^\pN$", r"^\pZ$", r"^\p{Sc}$", r"^[^\pL%\p{Sc}/]$"])
def test_narrowed_class_matches_same_ascii_characters(pattern):
    text = pa.array(ASCII_CHARACTERS)
    assert r"\p" not in (narrowed := cells.narrow_pattern(text, pattern))
    assert pc.match_substring_regex(text, narrowed) == pc.match_substring_regex(text, pattern)


@pytest.mark.parametrize("pattern", [cells.NUMBER_LIKE, times.DATE])
def test_narrowed_pattern_matches_same_cells(pattern):
    rng, tokens = random.Random(0), ["1", "12", "2027", " ", " ", "May", "kW", "$", ",", ".", "/", "-", "%"]
    text = pa.array(["".join(rng.choices(tokens, k=rng.randint(1, 6))) for _ in range(5000)] + ["1 May 2027", None])
    expected = pc.match_substring_regex(text, pattern)
    assert pc.any(expected).as_py()
    assert pc.match_substring_regex(text, cells.narrow_pattern(text, pattern)) == expected


def test_pattern_is_unchanged_for_non_ascii_text():
    assert cells.narrow_pattern(pa.array(["5", "5 €"]), cells.NUMBER_LIKE) == cells.NUMBER_LIKE
