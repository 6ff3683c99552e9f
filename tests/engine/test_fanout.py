import pytest

from kvevents.engine.fanout import EngineDeadError, Generation
from kvevents.engine.outputs import ChoiceDelta, Detokenizer, Stops
from kvevents.engine.request import RequestOutput
from kvevents.engine.tokenizer import ByteTokenizer


def parent(names, **stops):
    aborted = []
    children = {
        name: Detokenizer(index, ByteTokenizer().decode_stream(), Stops(**stops))
        for index, name in enumerate(names)
    }
    return Generation(children, aborted.extend), aborted


def output(name, text, finish_reason=None, cached=0):
    return RequestOutput(name, list(text), cached, finish_reason)


async def test_a_slow_reader_gets_each_choice_merged_with_its_own_ending():
    generation, aborted = parent("abc", strings=["!"], token_ids=[ord("#")])
    generation.receive(output("a", b"a", cached=16))
    generation.receive(output("c", b"c", cached=32))
    generation.receive(output("b", b"b", cached=32))
    generation.receive(output("b", b"b!?", cached=32))
    generation.receive(output("a", b"a#", "stop", cached=16))
    generation.receive(output("c", b"c", cached=32))
    reads = aiter(generation)
    assert await anext(reads) == [
        ChoiceDelta(0, "aa", list(b"aa#"), "stop", ord("#")),
        ChoiceDelta(1, "bb", list(b"bb!"), "stop", "!"),
        ChoiceDelta(2, "cc", list(b"cc")),
    ]
    assert (aborted, generation.num_cached_tokens) == (["b"], 16)
    generation.receive(output("c", b"c", "length"))
    assert [deltas async for deltas in reads] == [[ChoiceDelta(2, "c", list(b"c"), "length")]]
    assert generation.num_output_tokens == 9


async def test_closing_aborts_the_children_that_are_left():
    generation, aborted = parent("abc")
    generation.receive(output("b", b"b", "length"))
    generation.fail("a worker died")
    with pytest.raises(EngineDeadError, match="a worker died"):
        await generation.result()
    generation.close()
    assert aborted == ["a", "c"]


@pytest.mark.parametrize(
    ("stops", "text"),
    [
        (Stops(), "één🌊 END. more"),
        (Stops(["END.", "more"]), "één🌊 "),
        (Stops(["🌊 E"], include_string=True), "één🌊 E"),
        (Stops(["ENDLESS", "moreover"]), "één🌊 END. more"),
    ],
)
def test_text_comes_in_whole_characters_and_never_shows_part_of_a_stop(stops, text):
    detokenizer = Detokenizer(0, ByteTokenizer().decode_stream(), stops)
    tokens, seen = "één🌊 END. more".encode(), ""
    for count, token in enumerate(tokens, 1):
        delta = detokenizer.feed(output("a", [token], "length" if count == len(tokens) else None))
        seen += delta.text
        if delta.finish_reason:
            break
    assert seen == text
