"""What a site's feeds have sent, term by term, and what the maps make of it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from random import Random
from statistics import quantiles
from typing import NamedTuple

from wardwire.mappings.mapper import Mapper
from wardwire.mappings.suggestions import Suggestion, suggest, suggest_category
from wardwire.models.contract import Model
from wardwire.timeline.facts import VOID, Fact, Term

_SAMPLE = 400
_MOST_TEXTS = 200


class Code(NamedTuple):
    """What one row of a site map names."""

    source: str
    system: str
    code: str

    @classmethod
    def of(cls, term: Term) -> "Code":
        return cls(term.source, term.coding.system, term.coding.code or term.coding.display)


@dataclass
class Usage:
    rows: int = 0
    reached: Counter[str] = field(default_factory=Counter)  # by concept or group
    set_aside: Counter[str] = field(default_factory=Counter)  # by reason
    numbers: list[float] = field(default_factory=list)  # a sample, as sent
    texts: Counter[str] = field(default_factory=Counter)  # of values that got no concept


class Unmapped(NamedTuple):
    code: Code
    term: Term  # its commonest form
    rows: int
    reason: str
    suggestions: list[Suggestion]
    models: list[str]
    spread: list[float]  # 5th, 50th and 95th percentile
    texts: list[str]


class Survey:
    def __init__(self, facts: Iterable[Fact], mapper: Mapper, models: Iterable[Model]) -> None:
        self._mapper = mapper
        self._inputs = {model.name: model.inputs.recent | model.inputs.lasting for model in models}
        self.usage: dict[Term, Usage] = {}
        rng = Random(0)
        for fact in facts:
            if fact.status in VOID or not fact.term.codings:
                continue
            usage = self.usage.get(fact.term) or self.usage.setdefault(fact.term, Usage())
            usage.rows += 1
            for mapped in mapper(fact):
                for name in (mapped.concept, *mapped.groups) if mapped.concept else mapped.groups:
                    usage.reached[name] += 1
            if reason := mapper.why_unmapped(fact):
                usage.set_aside[reason] += 1
                if fact.value is not None:
                    # Reservoir sampling.
                    slot = len(usage.numbers) if len(usage.numbers) < _SAMPLE else rng.randrange(usage.rows)
                    if slot < _SAMPLE:
                        usage.numbers[slot : slot + 1] = [fact.value]
                elif fact.text and (fact.text in usage.texts or len(usage.texts) < _MOST_TEXTS):
                    usage.texts[fact.text] += 1

    def _models(self, names: Iterable[str]) -> list[str]:
        wanted = set(names)
        return [model for model, inputs in self._inputs.items() if inputs & wanted]

    def unmapped(self) -> list[Unmapped]:
        """The codes that a row in a site map could help, those that matter to a model first, and then by volume."""
        by_code: dict[Code, list[tuple[int, str, Term]]] = {}
        for term, usage in self.usage.items():
            meaning = self._mapper.meaning(term)
            if term.domain == "observation":
                # A stray impossible value is a charting error. A run of them is a wrong unit or a wrong code.
                fixable = Counter(
                    {it: n for it, n in usage.set_aside.items() if it not in ("no value", "unknown category")}
                )
                if fixable and (not meaning.conversion or fixable.total() > usage.rows / 2):
                    by_code.setdefault(Code.of(term), []).append((fixable.total(), fixable.most_common(1)[0][0], term))
            elif term.domain == "test" and not (meaning.concept or meaning.is_ignored):
                by_code.setdefault(Code.of(term), []).append((usage.rows, "unknown code", term))
        found = [self._entry(code, forms) for code, forms in by_code.items()]
        return sorted(found, key=lambda it: (not it.models, not it.suggestions, -it.rows, it.code))

    def _entry(self, code: Code, forms: list[tuple[int, str, Term]]) -> Unmapped:
        _, reason, term = max(forms, key=lambda form: (bool(self.usage[form[2]].numbers), form[0]))
        usage = self.usage[term]
        suggestions = suggest(self._mapper, term, usage.numbers, list(usage.texts.elements())[:_SAMPLE])
        names = {*self._mapper.meaning(term).names, *(it.concept for it in suggestions[:1])}
        spread = (
            quantiles(usage.numbers, n=20, method="inclusive")[::9] if len(usage.numbers) > 1 else usage.numbers * 3
        )
        # Only wording that recurs: a text that came once may be a note about one patient.
        texts = [text for text, rows in usage.texts.most_common(3) if rows > 2 and len(text) < 40]
        return Unmapped(
            code, term, sum(form[0] for form in forms), reason, suggestions, self._models(names), spread, texts
        )

    def unknown_categories(self) -> list[tuple[str, str, str, str, int]]:
        """Source, concept, value, suggested category and rows, by volume."""
        rows = Counter[tuple[str, str, str]]()
        for term, usage in self.usage.items():
            if (concept := self._mapper.meaning(term).concept) and usage.set_aside["unknown category"]:
                said = usage.texts + Counter(f"{number:g}" for number in usage.numbers)
                rows.update({(term.source, concept.name, text): total for text, total in said.items()})
        return [(*key, suggest_category(self._mapper, *key[1:]), total) for key, total in rows.most_common()]

    def coverage(self) -> Iterator[tuple[str, str, Counter[Code], Counter[str]]]:
        """For each input of each model: the rows that reach it, by code, and those set aside, by reason."""
        for model, inputs in self._inputs.items():
            for name in sorted(inputs):
                reached, lost = Counter[Code](), Counter[str]()
                for term, usage in self.usage.items():
                    if name in self._mapper.meaning(term).names:
                        reached[Code.of(term)] += usage.reached[name]
                        lost += usage.set_aside
                yield model, name, +reached, lost
