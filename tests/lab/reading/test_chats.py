import json

import pytest
from chatting import as_completions, as_texts, loss_options, make_chats, make_tokenizer, said, sft_trainer

from uws_crop.lab.errors import InputError
from uws_crop.lab.reading.chats import ChatReader

UNKNOWN = "{# a template that TRL has no marked copy of #}"
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}


def texts(tokenizer, chat):
    def spell(start, end):
        return tokenizer.decode(chat.tokens[start:end])

    return [(question and spell(*question), spell(start, end)) for start, end, question in chat.answers]


@pytest.mark.parametrize("loss", ["answers", "all"])
@pytest.mark.parametrize("form", [list, as_completions, as_texts])
@pytest.mark.parametrize("template", ["smollm2", "qwen3", "llama3"])
def test_tokens_and_labels_are_those_of_sft_trainer(template, form, loss):
    tokenizer, rows = make_tokenizer(template), form(make_chats(6))
    prepared = sft_trainer(rows, tokenizer, max_length=None, **loss_options(rows, loss)).train_dataset
    chats = list(map(ChatReader(tokenizer, loss), rows))
    assert [chat.tokens for chat in chats] == list(prepared["input_ids"])
    assert [chat.labels(loss) for chat in chats] == list(prepared["labels"])


@pytest.mark.parametrize("suffix", ["", UNKNOWN])
@pytest.mark.parametrize("template", ["smollm2", "qwen2_5", "qwen3", "llama3_1", "gemma3", "phi3", "mistral", "gptoss"])
def test_each_answer_is_found_with_its_question(template, suffix):
    tokenizer = make_tokenizer(template, suffix)
    asked = ["user", " a\n", "assistant", "é 雨", "user"]  # some of these are in the template too
    row = {"messages": said(*(text for i, question in enumerate(asked) for text in (question, f"Answer {i}.")))}
    chat = ChatReader(tokenizer)(row)
    for i, (question, answer) in enumerate(texts(tokenizer, chat)):
        assert question == asked[i].strip() and answer.count("Answer") == 1
        assert answer.partition(f"Answer {i}.")[2].strip(), "the token that ends the turn is trained"
        assert "user" not in answer
        assert tokenizer.decode(chat.tokens[: chat.answers[i].question[0]]).count("Answer") == i
    assert len(chat.answers) == len(asked)


@pytest.mark.parametrize("template", ["smollm2", "qwen2_5", "llama3"])
def test_a_template_without_markers_gives_what_its_marked_copy_does(template):
    marked, plain = (ChatReader(make_tokenizer(template, suffix)) for suffix in ("", UNKNOWN))
    assert all(marked(row) == plain(row) for row in make_chats(10))


@pytest.mark.parametrize("suffix", ["", UNKNOWN])
@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_thinking_2507"])
def test_an_answer_after_a_tool_call_needs_the_question_and_the_result(template, suffix):
    tokenizer = make_tokenizer(template, suffix)
    question, answer = said("Rain?", "No.")
    called = [{"role": "assistant", "content": None, "tool_calls": [CALL]}, {"role": "tool", "content": "dry"}]
    call, reply = texts(tokenizer, ChatReader(tokenizer)({"messages": [question, *called, answer]}))
    assert call[0] == "Rain?" and "Oslo" in call[1] and call[1].endswith("</tool_call><|im_end|>\n")
    assert reply[0].startswith("Rain?") and reply[0].endswith("dry") and "No." in reply[1]


def test_every_form_of_a_chat_reads_alike():
    read, messages = ChatReader(make_tokenizer()), said("Tea?", "Yes.")
    shared = [{"from": "human", "value": "Tea?"}, {"from": "gpt", "value": "Yes."}]
    rows = [{"conversations": shared}, {"messages": json.dumps(messages)}, {"prompt": "Tea?", "messages": messages}]
    assert all(read(row) == read({"messages": messages}) for row in [*rows, *as_completions([{"messages": messages}])])


@pytest.mark.parametrize("suffix", ["", UNKNOWN])
def test_a_greeting_has_no_question(suffix):
    tokenizer = make_tokenizer(suffix=suffix)
    chat = ChatReader(tokenizer)({"messages": said("", "Hello.", "Tea?", "Yes.")[1:]})
    assert texts(tokenizer, chat) == [(None, "Hello.<|im_end|>\n"), ("Tea?", "Yes.<|im_end|>\n")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "Tea?"}, "has no `messages`"),
        ({"messages": []}, "one or more messages"),
        ({"messages": "Tea?"}, "not JSON"),
        ({"messages": ["Tea?"]}, "`role` and `content`"),
        ({"messages": [{"role": "user", "text": "Tea?"}]}, "no `content`"),
        ({"messages": said([{"type": "image"}], "Yes.")}, "Only text"),
        ({"messages": said("Tea?")}, "no answer"),
        ({"messages": said("Tea?", "Yes.")[::-1]}, "chat template"),
    ],
)
def test_a_row_that_cannot_be_read_is_refused(row, cause):
    with pytest.raises(InputError, match=cause):
        ChatReader(make_tokenizer("gemma3"))(row)
