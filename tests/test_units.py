"""Our table of units, held to an independent UCUM library."""

import itertools

import pytest
from ucumvert import PintUcumRegistry

from wardwire.mappings import units
from wardwire.mappings.catalogue import shipped, unit_sizes

CONCEPTS, SPELLINGS = shipped().concepts, shipped().spellings


@pytest.fixture(scope="module")
def ucum():
    return PintUcumRegistry()


def test_every_conversion_that_we_make_agrees_with_ucumvert(ucum):
    simple = {name: ucum.from_ucum(name) for name in unit_sizes()}
    quantities = simple | {f"{a}/{b}": simple[a] / simple[b] for a, b in itertools.product(simple, repeat=2)}
    checked = set()
    for concept in (it for it in CONCEPTS.values() if it.type != "score" and it.unit not in ("", "Cel")):
        own = ucum.from_ucum(units.as_ucum(concept.unit, SPELLINGS)[0])
        for name, quantity in quantities.items():
            if found := units.conversion(name, concept, SPELLINGS):
                ratio = quantity / own / (concept.valence if name.startswith("meq/") and name[4:] != "meq" else 1)
                if not ratio.dimensionless:
                    ratio *= (concept.molar_mass * ucum.from_ucum("g/mol")) ** (1 if "g" in concept.unit else -1)
                assert found == (pytest.approx(ratio.to("dimensionless").magnitude, rel=1e-9), 0), (name, concept.name)
                checked.update(name.split("/"))
    assert checked == simple.keys()


def test_every_unit_that_a_spelling_means_has_a_size_or_is_made_of_those_that_do():
    parts = {part for meanings in SPELLINGS.values() for it in meanings for part in it.split("/") if part}
    assert parts - unit_sizes().keys() == {"Cel", "[degF]", "{score}"}


@pytest.mark.parametrize(("unit", "concept"), [("mL/m2", "height"), ("U/mol", "heart_rate"), ("[degF]", "weight")])
def test_a_unit_of_something_else_does_not_convert_even_if_its_dimensions_cancel(unit, concept):
    assert units.conversion(unit, CONCEPTS[concept], SPELLINGS) is None
