"""The audit's figures are those of looking at every window, one at a time."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from uws_crop.audit import audit, packings
from uws_crop.audit.advice import LONG_SPANS
from uws_crop.audit.packings import PACKINGS, Packer
from uws_crop.audit.tally import tally
from uws_crop.corpus import make_corpus
from uws_crop.lab.errors import InputError
from uws_crop.policies import POLICIES, weigh
from uws_crop.sampler import View, pack_whole

CUTS = {(False, False): "whole", (True, False): "cut_start", (False, True): "cut_end", (True, True): "cut_both"}


def ranges(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2, unique=True).map(sorted)


@st.composite
def documents(draw):
    size, spans = draw(st.integers(1, 30)), []
    for start, end in draw(st.lists(ranges(0, size), max_size=4)):
        evidence = draw(st.none() | ranges(start, end) | ranges(0, end))
        spans.append({"start": start, "end": end, "label": draw(st.sampled_from("ab")), "evidence": evidence})
    return {
        "text": "abcdefghijklmnopqrstuvwxyz0123"[:size],
        "label": draw(st.sampled_from([None, "a"])),
        "spans": spans,
    }


corpora = st.builds(
    lambda rows, repeats, separate: make_corpus(rows * repeats, separate=separate),
    st.lists(documents(), min_size=1, max_size=4),
    st.integers(1, 3),
    st.booleans(),
).filter(lambda corpus: corpus.labels)


def windows_of(corpus, packing, window):
    size = len(corpus.tape.tokens)
    return {
        "random": [range(size)[at : at + window] for at in range(max(1, size - window + 1))],
        "chunks": [range(size)[at : at + window] for at in range(0, size, window)],
        "truncate": [range(*corpus.bounds[i : i + 2])[:window] for i in range(len(corpus.lines))],
        "whole": list(map(range, *pack_whole(corpus.tape, window))),
    }[packing]


def jagged(view):
    """A user's own policy, whose weight jumps at every window."""
    return (view.first + 2 * view.last + view.lead) % 5 / 4


def by_enumeration(corpus, windows, window, spans):
    tape, visits = corpus.tape, []
    for span in spans:
        for places in windows:
            if seen := [at for at in range(tape.length[span]) if int(tape.start[span]) + at in places]:
                before = range(0 if tape.evidence is None else tape.evidence[span, 0], 0)
                visits.append((span, seen[0], seen[-1], sum(int(tape.start[span]) + at in places for at in before)))
    span, first, last, lead = np.array(visits, int).reshape(-1, 4).T
    evidence = None if tape.evidence is None else tape.evidence[span]
    view = View(first, last, tape.length[span], window, evidence, lead=lead)
    cuts = Counter(CUTS[a > 0, b < tape.length[i] - 1] for i, a, b, _ in visits)
    kept, never = {}, {}
    for policy, function in (POLICIES | {"own:jagged": jagged}).items():
        if judged := [i for i in spans if policy not in ("knowable", "grounded") or corpus.has_evidence[i]]:
            weight, own = weigh(function, view).weight, np.isin(span, judged)
            kept[policy] = weight[own].mean() if own.any() else None
            never[policy] = len(set(judged) - set(span[weight > 0]))
    return {
        "visits": len(visits),
        "unseen": len(set(spans) - set(span)),
        "shares": pytest.approx({cut: cuts[cut] / len(visits) if visits else None for cut in CUTS.values()}, abs=1e-12),
        "pull_kept": pytest.approx(kept, abs=1e-12),
        "never_pulled": never,
    }


@settings(max_examples=100)
@given(corpora, st.integers(1, 24) | st.integers(1, 200), st.sampled_from([16, 2**18]), st.sampled_from([0, 8]))
def test_every_figure(corpus, window, block, many):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packings, "_BLOCK", block)
        patch.setattr(packings, "_MANY", many)
        result = audit(corpus, window, windows=[], policy=jagged)
    for packing in PACKINGS:
        windows, label = windows_of(corpus, packing, window), corpus.tape.label
        assert result["packings"][packing] == {
            "windows": len(windows),
            "padding": pytest.approx(1 - np.mean([len(places) for places in windows]) / window),
            "dropped": pytest.approx(1 - len(set().union(*windows)) / len(corpus.tape.tokens)),
            **by_enumeration(corpus, windows, window, range(len(label))),
            "labels": {
                name: by_enumeration(corpus, windows, window, np.flatnonzero(label == i))
                for i, name in enumerate(corpus.labels)
            },
        }


@given(corpora, st.integers(1, 24), st.sampled_from(list(PACKINGS)))
def test_fragments_are_real_windows_of_each_kind_that_occurs(corpus, window, packing):
    result, tape = audit(corpus, window, packing, windows=[]), corpus.tape
    text = tape.tokens.tobytes().decode()
    shown = {text[places.start : places.stop] for places in windows_of(corpus, packing, window)}
    spans = {(corpus.labels[i], text[a:b]) for i, a, b in zip(tape.label, tape.start, tape.end, strict=True)}
    for each in result["fragments"]:
        assert each["context_before"] + each["text"] + each["context_after"] in shown
        assert (each["label"], each["lost_before"] + each["text"] + each["lost_after"]) in spans
        assert each["cut"] == CUTS[bool(each["lost_before"]), bool(each["lost_after"])]
    occurring = {cut for cut, share in result["packings"][packing]["shares"].items() if share} - {"whole"}
    assert {each["cut"] for each in result["fragments"]} == occurring


def test_the_curve_is_the_audit_at_each_window():
    corpus = make_corpus([{"text": "." * size, "label": "a"} for size in range(5, 300, 17)])
    curve = audit(corpus, 64)["curve"]
    assert [point["window"] for point in curve] == [16, 32, 64, 128, 256, 512] * len(PACKINGS)
    for point in curve:
        alone = audit(corpus, point.pop("window"), windows=[])["packings"][point.pop("packing")]
        assert point | {"labels": alone["labels"]} == alone


@pytest.mark.parametrize("window", [16, 10**4, 10**6, 10**9])
def test_random_windows_take_a_few_runs_a_span_at_any_window(window):
    corpus = make_corpus([{"text": "." * 10**5, "label": "a", "evidence": [500, 900]}] * 20)
    assert sum(len(runs.span) for runs in Packer(corpus).pack("random", window).runs()) <= 9 * 20


@pytest.mark.parametrize("packing", ["chunks", "whole"])
def test_long_overlapping_spans_take_a_few_runs_each_and_lose_nothing(packing, monkeypatch):
    rng, spans = np.random.default_rng(0), []
    for start in rng.integers(15_000, size=400).tolist():
        end = start + int(rng.integers(2, 5000 if len(spans) < 40 else 15))
        evidence = sorted(rng.choice(np.arange(start, end + 1), 2, replace=False).tolist())
        spans.append(
            {"start": start, "end": end, "label": "long" if len(spans) < 40 else "short", "evidence": evidence}
        )
    corpus = make_corpus([{"text": "." * 20_000, "spans": spans}])
    packed = Packer(corpus).pack(packing, 16)
    assert np.bincount(np.concatenate([runs.span for runs in packed.runs()])).max() <= 18
    grouped = tally(corpus, packed).figures(0)
    monkeypatch.setattr(packings, "_MANY", 10**9)
    assert grouped == {name: pytest.approx(value) for name, value in tally(corpus, packed).figures(0).items()}


def test_the_recommendation_follows_the_lengths():
    short, long = {"text": "." * 10, "label": "short"}, {"text": "." * 100, "label": "long"}

    def advice(rows, **options):
        found = audit(make_corpus(rows), 64, windows=[], **options)["recommendation"]
        return found["policy"], " ".join(found["sentences"])

    assert advice([short] * 99)[0] == "whole"
    assert advice([short] * 99 + [long])[0] == LONG_SPANS.policy
    policy, text = advice([short] * 99 + [long | {"label": "short"}])
    assert policy == "whole" and "never pulls 1 of the 100 spans" in text
    assert "whole-span packing it would keep 100%" in advice([short] * 99, packing="chunks")[1]
    late = {"text": "." * 100, "spans": [[80, 90, "late"]]}
    assert "nothing labelled 'late'" in advice([short, late], packing="truncate")[1]
    assert "`grounded` instead" in advice([short | {"evidence": [0, 1]}])[1]
    answered = {"text": "." * 20, "spans": [{"start": 10, "end": 20, "label": "answer", "evidence": [0, 8]}]}
    policy, text = advice([short, answered] * 9)
    assert policy == "grounded" and "9 spans have evidence before them" in text


def test_what_cannot_be_audited():
    with pytest.raises(InputError, match="nothing to audit"):
        audit(make_corpus([{"text": "tea", "label": None}]))
    with pytest.raises(InputError, match="10,001 different labels"):
        audit(make_corpus({"text": "tea", "label": i} for i in range(10_001)))
