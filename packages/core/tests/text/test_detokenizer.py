"""Streamed text against transformers' decode, on each kind of vocabulary."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_models import byte_fallback, byte_level, write_model

from octavo.models.folder import find_model
from octavo.text.detokenizer import Detokenizer
from octavo.text.tokenizer import Tokenizer
from octavo_protocol import SamplingParams

EMOJI = "😀👩‍👩‍👧 🇯🇵 naïve 日本語 🫠"
quick = settings(deadline=None, max_examples=150, derandomize=True)


@pytest.fixture(scope="module", params=[byte_level, byte_fallback, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def tokenizer(request, tmp_path_factory):
    if isinstance(request.param, str):
        return Tokenizer(find_model(request.param, weights=False))
    return Tokenizer(write_model(tmp_path_factory.mktemp("model"), request.param))


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def oracle(tokenizer, ids, skip=True):
    """What the ids add to a prompt."""
    options = {"skip_special_tokens": skip, "clean_up_tokenization_spaces": False}
    return tokenizer.hf.decode(ids_of(tokenizer, "Hello") + ids, **options).removeprefix("Hello")


def stream(tokenizer, ids, markers=(), **params):
    """Each delta's text and count of tokens, and the stop string that was met."""
    detokenizer = Detokenizer(tokenizer, SamplingParams(**params), markers)
    deltas = []
    for token in ids:
        detokenizer.push(token)
        if detokenizer.stop is not None:
            break
        deltas.append(detokenizer.take())
    return [*deltas, detokenizer.take(final=True)], detokenizer.stop


def joined(deltas):
    return "".join(text for text, _ in deltas)


def test_emoji_arrive_whole(tokenizer):
    ids = ids_of(tokenizer, EMOJI)
    assert "\ufffd" in "".join(tokenizer.decode([token]) for token in ids)
    deltas, _ = stream(tokenizer, ids)
    assert joined(deltas) == oracle(tokenizer, ids)
    assert joined(deltas).strip() == EMOJI


@quick
@given(st.text(st.characters(codec="utf-8")), st.booleans())
def test_any_text_streams_as_transformers_decodes_it(tokenizer, text, skip):
    ids = [*ids_of(tokenizer, text), tokenizer.hf.eos_token_id, *ids_of(tokenizer, text)]
    deltas, _ = stream(tokenizer, ids, skip_special_tokens=skip)
    assert joined(deltas) == oracle(tokenizer, ids, skip)
    assert sum(count for _, count in deltas) == len(ids)


def test_every_token_has_the_text_that_transformers_gives_it(tokenizer):
    for token in range(0, tokenizer.size, 1 + tokenizer.size // 3000):
        assert tokenizer.token_bytes(token).decode(errors="replace") == oracle(tokenizer, [token], skip=False)


def test_a_character_cut_off_by_the_end_is_dropped(tokenizer):
    ids = ids_of(tokenizer, "ok🫠")[:-1]
    deltas, _ = stream(tokenizer, ids)
    assert joined(deltas).strip() == "ok"
    assert sum(count for _, count in deltas) == len(ids)


def test_markers_are_not_skipped(tokenizer):
    eos = tokenizer.hf.eos_token_id
    assert joined(stream(tokenizer, [eos])[0]) == ""
    assert joined(stream(tokenizer, [eos], markers=[eos])[0]) == tokenizer.hf.eos_token


LETTERS = st.sampled_from(["a", "b", " ", "the", "\n", "🫠"])
STOPS = st.lists(st.lists(LETTERS, min_size=1, max_size=4).map("".join), min_size=1, max_size=3)


@quick
@given(st.lists(LETTERS, max_size=30).map("".join), STOPS, st.booleans())
def test_the_text_ends_at_the_first_stop_string(tokenizer, text, stops, include):
    ids = ids_of(tokenizer, text)
    whole = expected = oracle(tokenizer, ids)
    met = None
    for end in range(len(whole) + 1):
        if met := max(filter(whole[:end].endswith, stops), key=len, default=None):
            expected = whole[: end if include else end - len(met)]
            break
    deltas, stop = stream(tokenizer, ids, stop=stops, include_stop_str_in_output=include)
    assert (joined(deltas), stop) == (expected, met)


def test_only_what_could_become_a_stop_string_is_held_back(tokenizer):
    ids = ids_of(tokenizer, "one ENDLESS day, END OF IT")
    deltas, stop = stream(tokenizer, ids, stop="END OF IT")
    assert stop == "END OF IT"
    for count in range(1, len(deltas)):
        whole = oracle(tokenizer, ids[:count])
        held = max(length for length in range(len(stop)) if whole.endswith(stop[:length]))
        assert joined(deltas[:count]) == whole[: len(whole) - held]


def test_no_stop_string_counts_before_min_tokens(tokenizer):
    ids = ids_of(tokenizer, "a, b, c, d")
    deltas, _ = stream(tokenizer, ids, stop=",", min_tokens=len(ids_of(tokenizer, "a, b")))
    assert joined(deltas).strip() == "a, b"
