"""Evaluation problems that also occur in training, whatever their instruction, spacing or typesetting."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice

import numpy as np

from milepost.data.instructions import statement
from milepost.data.problems import Problem, ProblemFile
from milepost.grading.exact import Answer

type Phrase = tuple[str, ...]

PHRASE_WORDS = 4
ALIKE = ((6, 0.7), (20, 0.4))
"""With the same label, two problems are one if they share this many phrases and this much of the shorter.

A long problem that was retold keeps a smaller share than a short one with other numbers in it.
"""

_TYPESETTING = re.compile(r"\\(?:left|right|text\w*|math\w+|displaystyle|[dt](?=frac))")
_WORD = re.compile(r"[^\W\d_]+|\d+|[-+*/=<>^!]")


def find_overlap(training: Sequence[Problem] | ProblemFile, evaluation: Sequence[Problem]) -> dict[str, str]:
    """Return the id of each evaluation problem that is trained on, with the id of its twin."""
    boilerplate = _boilerplate(training) | _boilerplate(evaluation)
    by_words: dict[Phrase, list[str]] = defaultdict(list)
    by_label: dict[str, dict[str, set[Phrase]]] = defaultdict(dict)
    for problem in evaluation:
        by_words[words := _words(problem)].append(problem.id)
        by_label[Answer.read(problem.label).key][problem.id] = _phrases(words) - boilerplate
    indexes = {label: _Index(phrases) for label, phrases in by_label.items()}
    # An environment's games share one prompt. Their IDs cover their rows.
    prompts = Counter(problem.text for problem in evaluation)
    games = {
        words: set(by_words[words])
        for words in {_words(each) for each in evaluation if prompts[each.text] > 1}
    }
    twins: dict[str, str] = {}
    for problem in training:
        words = _words(problem)
        alike = by_words.get(words, [])
        if words in games:
            twins |= {problem.id: problem.id} if problem.id in games[words] else {}
            continue
        twins |= dict.fromkeys(alike, problem.id)
        if index := indexes.get(Answer.read(problem.label).key):
            for other in index.take_alike(_phrases(words) - boilerplate):
                twins.setdefault(other, problem.id)
    return {problem.id: twins[problem.id] for problem in evaluation if problem.id in twins}


class _Index:
    """The phrases of some problems. Those of a template occur in the same problems, and are counted as one."""

    def __init__(self, phrases: dict[str, set[Phrase]]) -> None:
        self.ids, self.sizes = list(phrases), np.array([len(own) for own in phrases.values()])
        self.waiting = np.ones(len(phrases), bool)
        holders: dict[Phrase, list[int]] = defaultdict(list)
        for number, own in enumerate(phrases.values()):
            for phrase in own:
                holders[phrase].append(number)
        groups: dict[tuple[int, ...], int] = {}
        self.group = {
            phrase: groups.setdefault(tuple(found), len(groups)) for phrase, found in holders.items()
        }
        self.members = [np.array(group) for group in groups]

    def take_alike(self, phrases: set[Phrase]) -> list[str]:
        """Return the problems that are alike to one with these phrases, each only the first time."""
        counts = Counter(map(self.group.__getitem__, filter(self.group.__contains__, phrases)))
        if counts.total() < ALIKE[0][0]:
            return []
        shared, shorter = np.zeros(len(self.ids), int), np.minimum(self.sizes, len(phrases))
        for group, count in counts.items():
            shared[self.members[group]] += count
        alike = np.logical_or.reduce([shared >= np.maximum(least, share * shorter) for least, share in ALIKE])
        self.waiting[found := np.flatnonzero(alike & self.waiting)] = False
        return [self.ids[number] for number in found]


def _words(problem: Problem) -> Phrase:
    return tuple(_WORD.findall(_TYPESETTING.sub(" ", statement(problem.text)).casefold()))


def _phrases(words: Phrase) -> set[Phrase]:
    return {words[start : start + PHRASE_WORDS] for start in range(len(words) - PHRASE_WORDS + 1)}


def _boilerplate(problems: Sequence[Problem] | ProblemFile) -> set[Phrase]:
    """Return the phrases that most problems of a set have, which are its instruction."""
    sample = list(islice(problems, 0, None, max(1, len(problems) // 200)))
    counts = Counter(phrase for problem in sample for phrase in _phrases(_words(problem)))
    return {phrase for phrase, count in counts.items() if count > max(2, len(sample) // 2)}
