"""Whatever a chat template does, the assistant's tokens count once, and no others count."""

import json
import random
from collections import Counter
from itertools import count

import pytest

import logitsurgery
from logitsurgery.surgery.checkpoint.folder import open_checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary
from logitsurgery.surgery.corpus.chat import ChatTemplate
from logitsurgery.surgery.corpus.corpus import Corpus
from logitsurgery.surgery.corpus.options import ReadOptions
from tests import tiny
from tests.checks import copy_of, edit_json

END = "<|im_end|>"
WORDS = [f"§{number}§" for number in range(600)]  # Each is one token, and is said once in a conversation.
USER, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}

# A template is put together from one way of writing each piece.
TEXTS = [
    "{{ m.content }}",
    "{{ m.content | trim }}",
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}",
    "{{ m.content.split('</think>')[-1] }}",
    "{% if not m.tool_calls %}{{ m.content }}{% endif %}",
    "{% if loop.last or not m.tool_calls %}{{ m.content }}{% endif %}",
    "{{ m.content }}{% if m.role == 'assistant' %}{{ m.content }}{% endif %}",
    "{{ m.content[:20] }}",
]
THOUGHTS = [
    "",
    "{{ m.reasoning_content }}",
    "{% if loop.last and m.thinking %}<think>{{ m.thinking }}</think>{% endif %}",
    "{% if m.reasoning_content and m.tool_calls %}{{ raise_exception('both') }}{% endif %}{{ m.reasoning_content }}",
]
CALLS = [
    "",
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}",
    "{% for call in m.tool_calls or [] %}{{ call.function.name + call.function.arguments }}{% endfor %}",
    "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% endif %}",
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}{{ m.tool_calls or '' }}",
    "{% for call in m.tool_calls %}{{ call.function.name }}{% endfor %}",
]
OPENINGS = ["", "<think>\n"]
ENDINGS = [f"{END}\n", f"{END}<|endoftext|>", "\n"]
FRAMES = [
    "TURNS",
    "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}TURNS",
    "TURNS{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}",
    "{% set messages = messages[-3:] %}TURNS",
    "{% set messages = messages | reverse | list %}TURNS",
]


def make_template(rng):
    pieces = [rng.choice(TEXTS), rng.choice(THOUGHTS), rng.choice(CALLS)]
    rng.shuffle(pieces)
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}: " + "".join(pieces) + rng.choice(ENDINGS) + "{% endfor %}"
    opening = "{% if add_generation_prompt %}<|im_start|>assistant: " + rng.choice(OPENINGS) + "{% endif %}"
    return rng.choice(FRAMES).replace("TURNS", turns) + opening


def make_conversation(rng, turns):
    """The messages, and the words of the assistant's."""
    numbers, written = count(), []

    def word(by_assistant=True):
        said = WORDS[next(numbers)]
        written.extend([said] * by_assistant)
        return said

    messages = [{"role": "system", "content": word(False)}] * rng.randint(0, 1)
    for _ in range(turns):
        if not messages or messages[-1]["role"] != "tool":
            messages.append({"role": "user", "content": word(False)})
        calls = [
            {"function": {"name": word(), "arguments": {"x": f'"{word()}\n'}}} for _ in range(rng.choice([0, 0, 1, 2]))
        ]
        reply = {"role": "assistant", "content": None, "tool_calls": calls}
        if not calls or rng.random() < 0.5:
            reply["content"] = f" {word()}\n" if rng.random() < 0.7 else f"<think>{word()}</think> and then {word()}"
        if rng.random() < 0.4:
            reply[rng.choice(["reasoning_content", "reasoning", "thinking"])] = word()
        messages += [reply, *({"role": "tool", "content": word(False)} for _ in calls)]
    return messages, written


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(WORDS)
    return tokenizer


def counted_tokens(path, tokenizer, template, record, **options):
    tokenizer.chat_template = template
    vocabulary = Vocabulary(tokenizer, len(tokenizer))
    corpus = Corpus(tiny.write_jsonl(path, [record]), vocabulary, options=ReadOptions(**options))
    ids = [token for document in corpus.documents(corpus.sources[0]) for token in document.counted_ids]
    return Counter(tokenizer.convert_ids_to_tokens(ids))


@pytest.mark.parametrize("seed", range(10))
def test_the_assistants_tokens_count_once_and_no_others(tokenizer, tmp_path, seed):
    rng = random.Random(seed)
    for _ in range(20):
        template, turns = make_template(rng), rng.choice([1, 2, 3, 5, 20])
        messages, written = make_conversation(rng, turns)
        tokens = counted_tokens(tmp_path / "a.jsonl", tokenizer, template, {"messages": messages})
        assert {word: tokens[word] for word in WORDS if tokens[word]} == dict.fromkeys(written, 1), template
        assert tokens[END] == turns, template


def test_all_roles_counts_what_the_template_drops_too(tokenizer, tmp_path):
    template = tiny.CHATML.replace("{{ m.content }}", THOUGHTS[2] + CALLS[3] + TEXTS[4])
    messages, _ = make_conversation(random.Random(0), 30)
    tokens = counted_tokens(tmp_path / "a.jsonl", tokenizer, template, {"messages": messages}, all_roles=True)
    assert {word: tokens[word] for word in WORDS if tokens[word]} == {
        w: 1 for w in WORDS if w in json.dumps(messages, ensure_ascii=False)
    }


def test_a_dropped_part_is_reported(tmp_path):
    vocabulary = Vocabulary(tiny.tokenizer(), tiny.VOCAB)
    corpus = Corpus(tiny.write_jsonl(tmp_path / "a.jsonl", [[USER, {**REPLY, "reasoning": "hm"}]]), vocabulary)
    assert [vocabulary.text(*one.counted_ids) for one in corpus.documents(corpus.sources[0])] == [f"hm\nA{END}"]
    assert "1 turns have reasoning that the chat template leaves out" in corpus.warnings()[0]


def test_a_model_may_stop_on_the_token_that_opens_the_next_turn(saved, tmp_path):
    model = copy_of(saved(), tmp_path / "model")
    tiny.tokenizer(chat_template=tiny.CHATML.replace(END, "")).save_pretrained(model)
    edit_json(model / "generation_config.json", lambda config: config.update(eos_token_id=[1, 2]))
    (rendered,), _ = ChatTemplate(load_vocabulary(open_checkpoint(model))).render([USER, REPLY], None)
    assert rendered.text[slice(*rendered.spans[0])] == "A<|im_start|>"


def test_the_processors_template_is_the_one_that_is_served(saved, tmp_path):
    model = copy_of(saved(), tmp_path / "model")
    (model / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHATML.replace(END, "!" + END)}))
    corpus = tiny.write_jsonl(tmp_path / "a.jsonl", [[USER, REPLY]])
    result = logitsurgery.build_keepset(model, corpus=corpus, save_counts=tmp_path / "counts")
    assert result.sources[0].first_text == f"A!{END}"


@pytest.mark.parametrize("between", [USER, {"role": "tool", "content": "R"}])
def test_the_messages_rendered_grow_linearly(monkeypatch, between):
    tokenizer, lengths = tiny.tokenizer(), []
    apply = tokenizer.apply_chat_template

    def measured(messages, **options):
        lengths.append(len(messages))
        return apply(messages, **options)

    def work(exchanges):
        lengths.clear()
        ChatTemplate(Vocabulary(tokenizer, tiny.VOCAB)).render([USER, *[REPLY, between] * exchanges], None)
        return sum(lengths)

    monkeypatch.setattr(tokenizer, "apply_chat_template", measured)
    assert work(500) <= 12 * work(50)
