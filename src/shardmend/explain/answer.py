"""Answers `shardmend explain`. It tries an id, then a known error, then the symptoms, then the rules' own text."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from shardmend.explain.symptoms.symptom import LOGS, Cause, Symptom
from shardmend.explain.symptoms.table import SYMPTOMS
from shardmend.findings.catalogue import all_rules
from shardmend.findings.finding import Rule

_MAX_DESCRIPTION_CHARS = 2000
"""A longer text is taken for part of a log, not for a description."""
_MAX_RESULTS = 3
_MAX_SIMILAR_IDS = 4
_MISTYPED_ID_SIMILARITY = 0.8
"""A hyphenated word this similar to an id is a typing error, and is not searched for as a description."""
_SUGGESTED_ID_SIMILARITY = 0.7
_PASTED_ERROR = re.compile(r"\w(?:Error|Exception)\b|Traceback \(|\[rank\d+\]|Tried to allocate|\b(?:ERROR|WARN)\b")


class PossibleCause(NamedTuple):
    """A rule that may apply, and how to confirm that it does."""

    rule: Rule
    confirmation: str | None = None

    def to_json(self) -> dict[str, object]:
        """Return the fields of the cause in JSON output."""
        return {**self.rule.to_json(), "tell": self.confirmation}


@dataclass(frozen=True)
class Answer:
    """The result of `explain`. `match` says what the text was recognised as."""

    match: Literal["id", "error", "symptom", "text", "none"]
    causes: tuple[PossibleCause, ...] = ()
    """The most likely cause comes first."""
    symptom: Symptom | None = None
    related: tuple[Symptom, ...] = ()
    """The next best symptoms or, for an id or an error, the symptoms that its rule causes."""
    similar_ids: tuple[str, ...] = ()
    """Ids with a similar spelling, if nothing matched."""
    commands: tuple[str, ...] = ()

    def to_json(self) -> dict[str, object]:
        """Return the fields of the answer in JSON output."""
        return {
            "match": self.match,
            "symptom": self.symptom.to_json() if self.symptom else None,
            "causes": [cause.to_json() for cause in self.causes],
            "related": [symptom.to_json() for symptom in self.related],
            "near": list(self.similar_ids),
            "commands": list(self.commands),
            "findings": [cause.rule(cause.rule.explanation).to_json() for cause in self.causes],
        }


def all_ids() -> list[str]:
    """Return the ids of all rules and symptoms, sorted."""
    return sorted([*all_rules(), *SYMPTOMS])


def explain(text: str) -> Answer:
    """Return the explanation of an id, a pasted error or a description of a symptom."""
    text = text.encode("utf-8", "replace").decode().strip()
    name = re.sub(r"[\s_]+", "-", text.lower().strip("[]`'\":,. "))
    is_one_word = len(text.split()) == 1
    if is_one_word and (answer := _explain_id(name)):
        return answer
    if is_one_word and "-" in name and (similar_ids := _similar_ids(name, _MISTYPED_ID_SIMILARITY)):
        return Answer("none", similar_ids=similar_ids)
    answer = _explain_text(text)
    if answer.causes:
        return answer
    if is_one_word:
        return replace(answer, similar_ids=_similar_ids(name, _SUGGESTED_ID_SIMILARITY))
    return _explain_id(name) or answer


def _explain_id(name: str) -> Answer | None:
    if name in SYMPTOMS:
        return _symptom_answer(SYMPTOMS[name], SYMPTOMS[name].causes)
    rule = all_rules().get("log-unknown" if name == "unknown" else name)  # `logs` prints this id as "unknown"
    if rule is None:
        return None
    return Answer("id", (PossibleCause(rule),), related=_symptoms_caused_by(rule))


def _symptoms_caused_by(rule: Rule) -> tuple[Symptom, ...]:
    return tuple(symptom for symptom in SYMPTOMS.values() if any(cause.id == rule.id for cause in symptom.causes))


def _similar_ids(name: str, min_similarity: float) -> tuple[str, ...]:
    ids = all_ids()
    similar = difflib.get_close_matches(name[:80], ids, cutoff=min_similarity)
    if len(name) > 3:
        similar += [other for other in ids if f"-{name}" in f"-{other}"]
    return tuple(dict.fromkeys(similar))[:_MAX_SIMILAR_IDS]


def _with_rules(causes: Iterable[Cause]) -> tuple[PossibleCause, ...]:
    rules = all_rules()
    return tuple(PossibleCause(rules[cause.id], cause.confirmation) for cause in causes)


def _symptom_answer(symptom: Symptom, causes: Iterable[Cause], related: Iterable[Symptom] = ()) -> Answer:
    return Answer("symptom", _with_rules(causes), symptom, related=tuple(related), commands=symptom.commands)


def _explain_text(text: str) -> Answer:
    # Explaining an id needs neither the search nor the log parser.
    from shardmend.explain.search import Query
    from shardmend.logs.pasted import read_pasted

    pasted = read_pasted(text)
    # For a log, search only for its first error, because healthy runs also mention NaN and timeouts.
    searched = text if pasted.first_error is None else pasted.first_error
    is_pasted = bool(_PASTED_ERROR.search(searched)) or searched != text or len(searched) > _MAX_DESCRIPTION_CHARS
    query = Query(searched[:_MAX_DESCRIPTION_CHARS], is_pasted=is_pasted)
    symptoms = query.matching_symptoms()
    # "CUDA out of memory in evaluation" contains a known error, but its other words say more than that error does.
    if pasted.causes and (is_pasted or pasted.is_certain or not symptoms):
        return _error_answer([PossibleCause(*cause) for cause in pasted.causes], symptoms)
    if symptoms:
        return _symptom_answer(symptoms[0], query.ranked_causes(symptoms[0]), symptoms[1:_MAX_RESULTS])
    if pasted.is_secondary_error:
        symptom = SYMPTOMS["only-an-echo"]
        return _symptom_answer(symptom, symptom.causes)
    if rules := query.matching_rules():
        return Answer("text", tuple(map(PossibleCause, rules[:_MAX_RESULTS])))
    return Answer("none", related=tuple(query.similar_symptoms()[:_MAX_RESULTS]))


def _error_answer(causes: list[PossibleCause], matching_symptoms: list[Symptom]) -> Answer:
    """Answer a known error. If it has several possible causes, the other causes of its symptom follow them."""
    related = _symptoms_caused_by(causes[0].rule)
    if not related or len(causes) == 1:
        return Answer("error", tuple(causes), related=related, commands=(LOGS,))
    symptom = next((symptom for symptom in matching_symptoms if symptom in related), related[0])
    others = {cause.rule.id: cause for cause in _with_rules(symptom.causes)}
    causes = [cause._replace(confirmation=others.pop(cause.rule.id, cause).confirmation) for cause in causes]
    return Answer("error", (*causes, *others.values()), symptom, commands=symptom.commands)
