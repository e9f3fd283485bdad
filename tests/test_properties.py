"""What must hold of any feed. Each example has patients of its own, on one database."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.builders import adt, at, merge, observation, obx, order, pulse, result, surgery, troponin, unlink
from tests.ward import Ward
from wardwire.engine.charts import read_history
from wardwire.models.contract import Occasion
from wardwire.timeline.identity import AsOf

_examples = itertools.count()


@pytest.fixture(scope="module")
def ward(tmp_path_factory):
    made = Ward(tmp_path_factory.mktemp("properties") / "site")
    yield made
    made.close()


def content(timeline):
    return [(it.kind, it.concept, it.value, it.status, it.observed_at, it.ended_at) for it in timeline.facts]


# Which of three results, its value, and its status; a version's own time is its place in the list.
versions = st.lists(
    st.tuples(st.integers(0, 2), st.integers(3, 6), st.sampled_from("PRFFCCUDWXI")), min_size=1, max_size=8
)
FHIR_STATUSES = dict(
    zip(
        "PRFCUDWXI",
        "preliminary unknown final corrected amended entered-in-error entered-in-error cancelled registered".split(),
        strict=True,
    )
)


def as_hl7(who, hours, which, value, status):
    return result(hours, obx(value, status=status), patient=who, drawn=which, issued=hours)


def as_fhir(who, hours, which, value, status):
    return observation(f"{who}-{which}", which, value, updated=hours, status=FHIR_STATUSES[status], patient=who)


@pytest.mark.parametrize("write", [as_hl7, as_fhir])
@given(story=versions, data=st.data())
def test_any_order_of_arrival_and_any_resends_give_the_same_timeline(ward, write, story, data):
    numbered = list(enumerate(story, 3))
    resent = data.draw(st.lists(st.sampled_from(numbered), max_size=4))
    timelines = []
    for arrival in (numbered, data.draw(st.permutations(numbered + resent))):
        who = f"order{next(_examples)}"
        items = {version: write(who, version[0], *version[1]) for version in numbered}
        for version in arrival:
            (ward.ingest if data.draw(st.booleans()) else lambda item: ward.feed(20, item))(items[version])
        timelines.append(content(ward.timeline(who)))
    assert timelines[0] == timelines[1]


def event(name, hours, a, b, value):
    return {
        "result": lambda: result(hours, obx(value), patient=a),
        "late": lambda: result(hours, obx(value), patient=a, drawn=0),
        "correct": lambda: result(hours, obx(value, status="C"), patient=a, drawn=0),
        "withdraw": lambda: result(hours, obx("", status="W"), patient=a, drawn=0),
        "admit": lambda: adt("A01", hours, patient=a),
        "discharge": lambda: adt("A03", hours, patient=a),
        "cancel": lambda: adt("A11", hours, patient=a),
        "die": lambda: adt("A08", hours, patient=a, person={"f30": "Y"}),
        "merge": lambda: merge(hours, a, b),
        "unmerge": lambda: unlink(hours, a, b),
    }[name]()


names = st.sampled_from("result late correct withdraw admit discharge cancel die merge unmerge".split())


@given(st.lists(st.tuples(names, st.permutations("abc"), st.integers(3, 6)), max_size=10), st.booleans())
def test_later_data_never_changes_an_earlier_view(ward, events, is_history):
    people = {letter: f"{letter}{next(_examples)}" for letter in "abc"}
    ward.ingest(*(result(0, obx(4), patient=who) for who in people.values()))
    views = {}
    for hours, (name, (a, b, _), value) in enumerate(events, 1):
        item = event(name, hours, people[a], people[b], value)
        ward.ingest(item) if is_history else ward.feed(hours, item)
        views |= {(who, hours): ward.timeline(who, hours) for who in people.values()}
    for (who, hours), then in views.items():
        now = ward.timeline(who, hours)
        assert (now.facts, now.person) == (then.facts, then.person)


backfill = st.lists(
    st.tuples(st.sampled_from("FCW"), st.sampled_from([0.5, 1, 2, 3]), st.integers(50, 150)), min_size=1, max_size=5
)


@given(rows=backfill, merges=st.booleans())
def test_a_backfill_never_changes_a_stored_decisions_inputs(ward, rows, merges):
    who, other = f"live{next(_examples)}", f"old{next(_examples)}"
    ward.feed(1, surgery(0.1, patient=who), pulse(1, patient=who), troponin(1, 90, patient=who, filler="T"))
    ward.feed(4, order(4, patient=who))
    for status, hours, value in rows:
        ward.ingest(pulse(hours + 0.5, value, status, patient=other if merges else who, drawn=hours))
        ward.ingest(troponin(hours + 0.5, value, status=status, patient=who, drawn=hours, filler="T"))
    if merges:
        ward.ingest(merge(2, other, who))

    history = read_history(ward.site, who)
    stored = [it for it in ward.logged() if it[0].alias.value == who]
    assert sorted((decision.model, decision.decided_at) for decision, _ in stored) == [
        ("dilution", at(4)),
        ("ileus", at(4)),
    ]
    for decision, logged in stored:
        then = history.timeline(AsOf(decision.decided_at, decision.seq))
        again = ward.site.models[decision.model].features(then, Occasion(decision.anchor, decision.due_at, 0)).arrays
        assert again.keys() == logged.keys()
        assert all(np.array_equal(again[name], logged[name], equal_nan=True) for name in logged)
