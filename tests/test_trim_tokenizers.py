"""The two promises of a trimmed tokenizer, for any keepset and any text. The tokenizers library does the cutting."""

import json
import random
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from logitsurgery.surgery.checkpoint.folder import open_checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import load_vocabulary
from logitsurgery.surgery.trim.ids import IdMap
from logitsurgery.surgery.trim.keep import complete_for_trimming
from logitsurgery.surgery.trim.tokenizer import trimmed_definition
from tests import tiny, tiny_trim

WORDS = [word for language in tiny.LETTERS for line in tiny.sentences(60, 4, language) for word in line.split()]
LETTERS = st.text("".join(tiny.LETTERS.values()) + " ")
# SentencePiece's own sign for a space comes back as a space, trimmed or not.
ANY = st.text(st.characters(codec="utf-8", exclude_characters=tiny_trim.SPACE))
TEXTS = st.lists(st.sampled_from([*WORDS, *tiny_trim.SPECIAL, " "]) | LETTERS | ANY, max_size=12).map("".join)


@pytest.fixture(scope="module", params=tiny_trim.KINDS)
def trim(request, tmp_path_factory):
    """Returns the source's tokenizer, and a function from some tokens to the trimmed one and its old ids."""
    checkpoint = open_checkpoint(tiny_trim.save(tmp_path_factory.mktemp("model"), kind=request.param))
    vocabulary = load_vocabulary(checkpoint)

    @cache
    def to(tokens):
        ids = IdMap(sorted(complete_for_trimming(checkpoint, vocabulary, tokens)), vocabulary.size)
        return Tokenizer.from_str(json.dumps(trimmed_definition(vocabulary.definition, ids))), ids.kept

    return tiny_trim.tokenizer(request.param).backend_tokenizer, to


def some_tokens(seed):
    return tuple(random.Random(seed).sample(range(tiny.TOKENS), 60 * seed))


@given(text=TEXTS, seed=st.integers(0, 5))
def test_any_text_round_trips(trim, text, seed):
    trimmed, _ = trim[1](some_tokens(seed))
    assert trimmed.decode(trimmed.encode(text, add_special_tokens=False).ids, skip_special_tokens=False) == text


@given(text=TEXTS, seed=st.integers(0, 5))
def test_text_of_kept_tokens_is_cut_alike(trim, text, seed):
    before = trim[0].encode(text).ids
    trimmed, kept = trim[1]((*some_tokens(seed), *before))
    assert [kept[token] for token in trimmed.encode(text).ids] == before


@given(kept=st.sets(st.integers(0, 99), min_size=1).map(sorted), old=st.integers(0, 120))
def test_the_id_map_keeps_the_order_and_can_be_undone(kept, old):
    ids, surviving = IdMap(kept, 100), [*kept, *range(100, 121)]
    assert ids.rows(old) == [token for token in surviving if token < old]
    assert (old in ids) == (old in surviving)
    if old in ids:
        assert ids.new(old) == surviving.index(old) and ids.old(ids.new(old)) == old
