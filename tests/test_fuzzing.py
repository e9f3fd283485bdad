import pytest

from tests.fuzzing import fuzz, seeds


@pytest.mark.parametrize("kind", ["hl7", "fhir"])
def test_a_short_seeded_fuzz_finds_no_crash(kind):
    runs, refused = fuzz(kind, seeds(kind), 1, lambda runs: runs < 2000)
    assert 0 < refused < runs / 2
