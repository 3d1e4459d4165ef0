"""Ranks the symptoms, their causes and the rules by how well they match a description, with BM25.

BM25 always has a best result, so two tests come first: the text has to be about training, and it has to describe a
fault. A text that fails either gets no answer, unless it quotes one of a symptom's examples or error messages.
"""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from functools import cache
from itertools import pairwise
from typing import Generic, TypeVar

from shardmend.explain.symptoms.symptom import Cause, Symptom
from shardmend.explain.symptoms.table import SYMPTOMS
from shardmend.explain.terms import (
    FAULT_SYNONYMS,
    FAULT_TERMS,
    JARGON_PREFIXES,
    OTHER_SYNONYMS,
    correct_spelling,
    split_words,
    stem,
    terms_of,
    to_terms,
)
from shardmend.findings.catalogue import all_rules
from shardmend.findings.finding import Rule

_K1 = 1.5
"""BM25's saturation: how much a term gains from being repeated in a document."""
_B = 0.3
"""BM25's penalty for long documents."""
_CAUSE_TEXT_WEIGHT = 0.15
"""The weight of a word in a cause's text. A word in the title or in an example has the weight 1."""
_ERROR_FRAGMENT_WEIGHT = 0.5
_WORD_PAIR_WEIGHT = 0.4
_FAULT_WEIGHT = 2.0
"""What went wrong matters more than where: "FSDP hangs" is first of all a hang."""
_MIN_SHARE_OF_BEST = 0.4
"""A symptom that scores less than this share of the best score is not shown."""
_MIN_SCORE = 5.5
"""A text whose best score is lower, such as "it does not work", is too vague to answer."""
_MIN_SCORE_WITHOUT_FAULT_TERM = 8.0
"""A text that matches this well describes a symptom, even if none of its terms names a fault."""
_MAX_UNKNOWN_SHARE = 0.3
"""In a text without jargon, the share of terms that may occur in no symptom."""
_MIN_SYMPTOM_COVERAGE = 0.5
"""In a text without jargon, the share of terms that the best symptom's title or examples have to contain."""
_MIN_RULE_COVERAGE = 0.7
"""The share of a text's terms, weighted by rarity, that a rule's own text has to contain."""

Key = TypeVar("Key", bound=Hashable)


def _with_pairs(terms: list[str]) -> list[str]:
    """Add each pair of neighbouring terms, in either order, as one more term."""
    return terms + [" ".join(sorted(pair)) for pair in pairwise(terms)]


class Index(Generic[Key]):
    """A BM25 index. A document is a list of texts, each with the weight that its terms count."""

    def __init__(self, documents: Mapping[Key, Iterable[tuple[str, float]]]) -> None:
        self._frequencies: dict[Key, dict[str, float]] = {}
        self._document_counts: dict[str, float] = {}
        for key, texts in documents.items():
            frequencies = self._frequencies[key] = {}
            for text, weight in texts:
                for term in _with_pairs(terms_of(text)):
                    frequencies[term] = frequencies.get(term, 0) + weight
            for term, frequency in frequencies.items():
                self._document_counts[term] = self._document_counts.get(term, 0) + min(frequency, 1)

    def __contains__(self, term: str) -> bool:
        return term in self._document_counts

    def frequency(self, key: Key, term: str) -> float:
        """Return the weighted number of times that a term occurs in a document."""
        return self._frequencies[key].get(term, 0)

    def scores(self, terms: list[str]) -> dict[Key, float]:
        """Return each document's score for a query, best first. Equal scores keep the documents' order."""
        lengths = {key: sum(frequencies.values()) for key, frequencies in self._frequencies.items()}
        mean_length = sum(lengths.values()) / len(lengths)
        scores = dict.fromkeys(lengths, 0.0)
        for term in filter(self.__contains__, dict.fromkeys(_with_pairs(terms))):
            count = self._document_counts[term]
            weight = math.log(1 + (len(lengths) - count + 0.5) / (count + 0.5))
            if term in FAULT_TERMS:
                weight *= _FAULT_WEIGHT
            elif " " in term:
                weight *= _WORD_PAIR_WEIGHT
            for key, length in lengths.items():
                frequency = self.frequency(key, term)
                saturation = _K1 * (1 - _B + _B * length / mean_length)
                scores[key] += weight * frequency * (_K1 + 1) / (frequency + saturation)
        return dict(sorted(scores.items(), key=lambda item: -item[1]))


def _symptom_texts(symptom: Symptom) -> list[tuple[str, float]]:
    texts = [(text, 1.0) for text in (symptom.title, *symptom.examples)]
    texts += [(fragment, _ERROR_FRAGMENT_WEIGHT) for fragment in symptom.error_fragments]
    for cause in symptom.causes:
        texts += [(text, _CAUSE_TEXT_WEIGHT) for text in (cause.id, cause.confirmation, cause.keywords)]
    return texts


@cache
def _symptom_index() -> Index[Symptom]:
    return Index({symptom: _symptom_texts(symptom) for symptom in SYMPTOMS.values()})


@cache
def _vocabulary() -> frozenset[str]:
    texts = [text for symptom in SYMPTOMS.values() for text in (symptom.title, *symptom.examples)]
    return frozenset(split_words(" ".join([*texts, *FAULT_SYNONYMS.values(), *OTHER_SYNONYMS.values()])))


def _correct_word(word: str) -> str:
    if to_terms([word])[0] in _symptom_index() or word.startswith(JARGON_PREFIXES):
        return word
    return correct_spelling(word, _vocabulary())


def _without_punctuation(text: str) -> str:
    """Return a text's lower-case words, with a space before and after each."""
    return " ".join(["", *re.findall(r"[^\W_]+", text.lower()), ""])


class Query:
    """A user's description of a fault, or an error message that was pasted."""

    def __init__(self, text: str, *, is_pasted: bool) -> None:
        self._is_pasted = is_pasted
        self._plain_text = _without_punctuation(text)
        self._words = split_words(text)
        words = list(map(_correct_word, self._words))
        self._terms = to_terms(words)
        self._scores = _symptom_index().scores(self._terms)
        self._has_jargon = any(word.startswith(JARGON_PREFIXES) for word in words)

    def _quotes(self, symptom: Symptom) -> bool:
        phrases = symptom.error_fragments if self._is_pasted else symptom.error_fragments + symptom.examples
        return any(_without_punctuation(phrase) in self._plain_text for phrase in phrases)

    def _is_about_training(self) -> bool:
        if self._has_jargon:
            return True
        best = next(iter(self._scores))
        terms = [term for term in self._terms if not term[0].isdigit()]
        unknown = sum(term not in _symptom_index() for term in terms)
        shared = sum(_symptom_index().frequency(best, term) >= 1 for term in terms)
        return unknown <= _MAX_UNKNOWN_SHARE * len(terms) and shared >= _MIN_SYMPTOM_COVERAGE * len(terms)

    def _describes_fault(self) -> bool:
        min_score = _MIN_SCORE_WITHOUT_FAULT_TERM if FAULT_TERMS.isdisjoint(self._terms) else _MIN_SCORE
        return max(self._scores.values()) >= min_score

    def _best_symptoms(self) -> list[Symptom]:
        threshold = _MIN_SHARE_OF_BEST * max(self._scores.values())
        return [symptom for symptom, score in self._scores.items() if score > threshold]

    def matching_symptoms(self) -> list[Symptom]:
        """Return the symptoms that match, best first.

        A pasted error matches only the symptoms whose error fragments it contains. Its other words are not searched.
        """
        quoted = list(filter(self._quotes, self._scores))
        if self._is_pasted or not self._is_about_training() or not self._describes_fault():
            return quoted
        return list(dict.fromkeys(self._best_symptoms() + quoted))

    def similar_symptoms(self) -> list[Symptom]:
        """Return symptoms on the same subject, for a text that is about training but describes no known fault."""
        return self._best_symptoms() if self._has_jargon and not self._is_pasted else []

    def ranked_causes(self, symptom: Symptom) -> list[Cause]:
        """Return a symptom's causes: first those whose keywords the text uses, then the others in their usual order."""

        def longest_match(cause: Cause) -> int:
            keywords = (set(terms_of(keyword)) for keyword in cause.keywords.split(", "))
            return max((len(terms) for terms in keywords if terms.issubset(self._terms)), default=0)

        return sorted(symptom.causes, key=longest_match, reverse=True)

    def matching_rules(self) -> list[Rule]:
        """Return the rules whose own text contains nearly all of the words, best first."""
        stems = _stems(self._words)
        if len(stems) < 2 or self._is_pasted:  # one word alone says too little
            return []
        rules = all_rules()
        rule_stems = {
            rule.id: _stems(split_words(f"{rule.id} {rule.explanation} {rule.fix or ''}")) for rule in rules.values()
        }
        counts = Counter(word for words in rule_stems.values() for word in words)
        rarity = {word: math.log(len(rules) / (counts[word] or 1)) for word in stems}
        ranking = []
        for rule_id, words in rule_stems.items():
            coverage = sum(rarity[word] for word in sorted(stems & words)) / sum(rarity.values())
            words_in_id = len(stems & _stems(rule_id.split("-")))
            if coverage >= _MIN_RULE_COVERAGE and words_in_id >= (1 if self._has_jargon else 2):
                ranking.append((-coverage, -words_in_id, rule_id))
        return [rules[rule_id] for _, _, rule_id in sorted(ranking)]


def _stems(words: Iterable[str]) -> set[str]:
    return {stem(word) for word in words if not word[0].isdigit()}
