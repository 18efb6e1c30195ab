"""The final answer of a response without a box: what it announces last, or else what it closes with."""

import re
from collections import deque

from milepost.grading.claims import CONSEQUENCE, HEDGE, announced_value, concluded_value
from milepost.grading.sentences import bare, emphasised, has_words, sentences, values, without_emphasis

WINDOW = 2500
"""How many characters are read after a marker, or at the end of a response."""
MAX_MARKERS = 8
"""How many markers are tried, from the last one back."""

# A marker is a line that is only a heading, a label such as "Answer:", or a phrase in a sentence.
_MARKER = re.compile(
    r"(?P<heading>\n[ \t#>*_]{0,12}(?:(?:step )?\d{1,2}[.:)] )?[^\w\n]{0,4}(?:(?:the|my|our) )?(?:final )?"
    r"(?:answers?|result|conclusion|solution(?<=final solution))[*_: \t#]{0,12}(?=\r?\n))"
    r"|(?P<label>(?:answers?|\bans|final (?:result|value|solution)"
    r"|correction)[*_}\" ]{0,4}(?:[:=\N{FULLWIDTH COLON}]"
    r"|(?<= )[-\N{EN DASH}\N{EM DASH}→](?= ))|<(?:final_)?answer>|\nA:(?![^\n]{0,200}\nB:)"
    r"|####(?=[ $]{0,4}-?\d[\d,./]{0,40}(?-i:(?: [a-z]{1,20})?)[ \r]{0,4}(?:\n|$)))"
    r"|(?P<phrase>answers?|final result|correct (?:option|choice))[*_]{0,3}(?: to (?:the|this"
    r"|your) (?:problem|question))?"
    r" (?:is|are|equals|(?:should|must|would|will) be)\b",
    re.IGNORECASE,
)
_CLAUSE_START = re.compile(r"[.!?]\s|\n|\b(?:so|but|thus|therefore|hence)\b")
_WORKING = re.compile(r"(?:let|to|first|we (?:need|start|first|begin|are given|know))\b", re.IGNORECASE)
# Before a marker, what shows that the response does not stand by it.
_SUPPOSED = re.compile(
    r"\b(?:if(?! (?:we|you) (?!had|were))|unless|whether|suppose|assum\w+|thought|otherwise|(?:not"
    r"|\w+n't) (?:think|believe|sure|true)|doubt"
    rf"|at first|initially|{HEDGE}|no way|false that|(?<!\bI )(?<!\bwe )(?:think|say|said|guess|claim|expect)s?"
    r"|(?:wrong|incorrect|tempting|naive|intermediate|partial|^no|previous|earlier)(?= $))\b",
    re.IGNORECASE,
)
# After a marker, what describes an answer and gives none.
_COMMENT = re.compile(
    r"\W*(?:(?:indeed|also|therefore|thus|clearly|now|so) )?(?:correct|right|unique|consistent|verified|confirmed"
    r"|reasonable|valid|plausible|exact|in (?:lowest|simplest)|(?:already|fully) |rounded|given|shown"
    r"|an? (?:integer|whole)"
    r"|it (?:fits|works|satisfies|matches)|as expected|the same|independent|supported|simplified)",
    re.IGNORECASE,
)
# How a sentence begins when it follows the conclusion.
_AFTERWORD = re.compile(
    r"\W*(?:(?:I )?hope|let me know|please|feel free|if you (?:have|need|want|'d)|would you|do you"
    r"|is there anything"
    r"|happy|good luck|thank|(?:we are |we're )?done|q\.?e\.?d|(?:as a )?(?:quick |sanity |double.)?check\b"
    r"|(?:to |(?:we|you|one) (?:can |may )?)?(?:verif|check(?:\b|ing:|ing by)|confirm)|note\b|remark"
    r"|confidence|time taken|source:"
    r"|(?:this|that|it) (?:\w+ )?(?:agrees|matches|checks|confirms|completes|concludes|makes sense|is consistent))"
    r"|~|-[A-Z][\w.]+$|\\?\$?\\(?:black)?square",
    re.IGNORECASE,
)
_RETRACTION = re.compile(
    r"\A\W{0,12}(?:(?:wait|hmm+|but|oops|actually|however|sorry)\W{1,4}){0,3}(?:no[,.!]"
    r"|or\b(?!,? (?:equiv|in |as |simply|approx|about))"
    r"|(?:that|this|which|it)(?: is| was|'s| can't be| cannot be) (?:wrong|incorrect|a mistake|an error"
    r"|not (?:right|correct)|right(?<=be right)))"
    r"|(?<!earlier )(?<!first )\bI(?: have|'ve)? (?:made (?:a mistake|an error)|mis(?:counted"
    r"|calculated|read)|was wrong"
    r"|take that back)(?![^.\n]{0,60}(?:earlier|at first|before|initial))"
    r"|\b(?:scratch that|on second thought|wait,? no\b|correction:|actually,? (?:it is|it's|it should be|no\b))",
    re.IGNORECASE,
)
_SECOND_THOUGHT = re.compile(
    r"\b(?:wait|oops|actually|however|hold on|hmm+|but (?:that|this)|redo|edit|update"
    r"|kidding)\b(?!\W*(?:let me|let's|I should) (?:double.)?(?:check"
    r"|verify|confirm))",
    re.IGNORECASE,
)
_CONCLUDES = re.compile(
    r"\b(?:so|thus|therefore|hence|means|total|get|gives?)\b|=|(?:\b(?:is|are|be)|'s|:) \W*\d", re.IGNORECASE
)
# "To verify the answer:" speaks of an answer, and gives none.
_OBJECT = re.compile(
    r"\b(?:check|verify|confirm|test|explain|justify|prove)(?:ing)? (?:(?:the|our|this|my) )?(?:final )?$",
    re.IGNORECASE,
)
_OTHER_CASE = re.compile(
    r"\W*(?:for|with|without|when|in(?! (?:conclusion|summary|total|short|fact|the end))|had|note)\b",
    re.IGNORECASE,
)
_NEXT_STEP = re.compile(r"^[#* ]*(?:Step|Part) \w+\b(?!.*(?i:check|verif))", re.MULTILINE)
_OF_A_PART = re.compile(r"\b(?:for|in) (?:the first|this) (?:part|case|step)|\bso far\b")
_LAST_ASIDE = re.compile(r"(?<=[.\]$])\s+\([A-Z][a-z].*[.!]\)$")
_BULLET = re.compile(r"[-*•>] +")
_DRAWING = re.compile(r"\[asy\].*?(?:\[/asy\]|$)", re.DOTALL)


def prose_answer(text: str) -> str | None:
    text = "\n" + text
    markers = deque(_MARKER.finditer(text), maxlen=MAX_MARKERS)
    declared = min((marker.start() for marker in markers if not marker["phrase"]), default=len(text))
    comment, unread = None, 0
    for marker in reversed(markers):
        lead = _CLAUSE_START.split(text[max(0, marker.start() - 200) : marker.start()])[-1]
        rest = text[marker.end() : marker.end() + WINDOW]
        if _COMMENT.match(rest) and (marker["phrase"] or lead.endswith("is the ")):
            continue
        if not marker["phrase"] and _OBJECT.search(lead):
            continue
        is_variant = marker["phrase"] and marker.start() > declared and _OTHER_CASE.match(lead)
        if is_variant or (marker[0][0] != "\n" and _SUPPOSED.search(lead)):
            unread = max(unread, marker.end() + len(next(iter(sentences(rest)), "")) + 1)
            continue
        if not (statement := _statement(rest)):
            continue
        sentence, later = statement
        is_final = "final" in (lead[-6:] + marker[0]).lower()
        is_interim = _OF_A_PART.search(sentence) or ("nswer" not in marker[0] and _NEXT_STEP.search(later))
        if is_interim and later and not is_final:
            return _closing(later)
        if marker["phrase"] and not values(sentence) and _AFTERWORD.match(lead):
            comment = comment or sentence
        elif marker["phrase"] or is_final or not _opens_working(sentence, later):
            return _unless_revised(sentence, later)
    return _closing(text[unread:]) or comment


def _opens_working(sentence: str, later: str) -> bool:
    """Say whether "Answer:" heads a whole solution, which then ends in its result."""
    if not (later and re.match(r"(?:[A-Za-z',]+ ){2}.* .", sentence)):
        return False
    last = later.rpartition("\n")[2]
    return not _AFTERWORD.match(last) and bool(
        _WORKING.match(sentence) or CONSEQUENCE.match(last) or "=" in last
    )


def _unless_revised(sentence: str, later: str) -> str | None:
    if (resumed := after_retraction(later)) is not None:
        return _closing(resumed)
    doubt = _SECOND_THOUGHT.search(later)
    is_revised = doubt and _CONCLUDES.search(later, doubt.start())
    return (_closing(later[doubt.start() :]) if doubt and is_revised else None) or _announced(sentence)


def revision(later: str) -> str | None:
    """Return the answer that replaces a box: one announced as final, or announced after second thoughts."""
    for marker in reversed(deque(_MARKER.finditer(later), maxlen=MAX_MARKERS)):
        if "final" in marker[0].lower() + later[max(0, marker.start() - 6) : marker.start()].lower():
            return prose_answer(later)
        if doubt := _SECOND_THOUGHT.search(later, 0, marker.start()):
            return prose_answer(later[doubt.start() :])
    return None


def after_retraction(later: str) -> str | None:
    """Return what follows the last retraction, if the text after an answer takes that answer back."""
    found = deque(_RETRACTION.finditer(later), maxlen=1)
    if not found:
        return None
    # "Or maybe 11" withdraws one answer without giving another.
    return "" if found[0][0].lower().endswith("or") else later[found[0].end() :]


def _statement(text: str) -> tuple[str, str] | None:
    """Return the sentence after a marker, with any lines that continue it as a list, and then the rest."""
    text = re.split(r"</(?:final_)?answer>", text)[0]
    text = re.sub(r"^[*_:]*(?:[ :]*\})?[*_:]*", "", without_emphasis(text))
    text = re.sub(r'^ ?"?([^"{}\n]+?)"?\s*\}\s*$', r"\1", text)  # The end of a JSON object.
    text = re.sub(r"(?<=\n)\d[.)] (?=\S)", "- ", text)
    found = [sentence for sentence in sentences(text) if bare(sentence)]
    while found and found[0].endswith(":") and not values(found[0]):
        found.pop(0)
    if not found:
        return None
    bulleted = _BULLET.match(found[0]) and "\n" in text[: text.find(found[0])]
    sentence = found.pop(0)[2 if bulleted else 0 :]
    while found:
        if bulleted and _BULLET.match(found[0]):
            sentence += ", " + found.pop(0)[2:]
        elif re.search(r"(?:,|\b(?:or|and|is|are)|=)$", sentence) or re.match(r"(?:or|and)\b|=", found[0]):
            sentence += " " + found.pop(0)
        else:
            break
    return sentence, "\n".join(found)


def _announced(sentence: str) -> str | None:
    """Return a statement's value. Without a clear one it is the answer as it stands: words, or a hedge."""
    claim = re.split(r",? \(?(?:because|since)\b|, (?:as|so|which)\b|;", sentence)[0]
    if re.match(r"\(?[A-E]\)", claim) or not values(claim):
        return bare(claim) or None
    return announced_value(sentence) or bare(sentence)


def _closing(text: str) -> str | None:
    """Return the value of the last sentence, once farewells, checks and notes are set aside."""
    text = _DRAWING.sub("", text)
    tail = text[-WINDOW:].partition("\n")[2] or text[-WINDOW:] if len(text) > WINDOW else text
    found = sentences(_LAST_ASIDE.sub("", without_emphasis(tail).rstrip()))
    while found and (_AFTERWORD.match(found[-1]) or _is_comment(found[-1])):
        found.pop()
    if not found:
        return None
    sentence = found[-1]
    if _BULLET.match(sentence) and len(found) > 1 and _BULLET.match(found[-2]) and not has_words(sentence):
        return None  # The last item of a list.
    if len(found) > 1 and re.search(r"\b(?:or|not|than|least|most)$", found[-2]):
        return None
    stressed = [part for part in emphasised(tail) if part in sentence]
    if not values(sentence):
        named = (part for part in stressed if sentence.rstrip(".").endswith(f" is {part}"))
        return next(named, None) if has_words(sentence) else bare(sentence) or None
    follows_conclusion = len(found) > 1 and CONSEQUENCE.match(found[-2]) and values(found[-2])
    if follows_conclusion and not (stressed or _CONCLUDES.search(sentence) or not has_words(sentence)):
        return None  # Either sentence may hold the result.
    answer = concluded_value(sentence, stressed, is_alone=len(found) == 1)
    return answer.removesuffix("!") if answer and has_words(sentence) else answer


def _is_comment(sentence: str) -> bool:
    return any(_COMMENT.match(sentence, marker.end()) for marker in _MARKER.finditer(sentence))
