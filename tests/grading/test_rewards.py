"""What each built-in reward says of a response."""

import json
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from milepost.grading import Grader, Verdict, explain_zero


@pytest.fixture(scope="module")
def math():
    with Grader("math") as grader:
        yield grader


def grade(grader, response, label, *, cut=False, opened=False):
    return grader.submit(response, label, {}, cut=cut, opened_thinking=opened).result()


def table(text):
    return [tuple(side.strip() for side in line.split("<>")) for line in text.strip().splitlines()]


EQUAL = table(r"""
    25 <> 025
    0 <> 0
    336 <> 336^\circ
    1,000 <> 1000
    10{,}000 <> 10,\!000
    0.5 <> \dfrac12
    -\frac{3}{4} <> \frac{-3}{4}
    −7 <> -7
    2\frac{1}{2} <> 2.5
    2 1/2 <> 5/2
    1.5e3 <> 1500
    2.5 \times 10^3 <> 2500
    0.333333 <> \frac{1}{3}
    1.414214 <> \sqrt2
    \$18.00 <> 18
    50\% <> 50
    50\% <> 0.5
    5\text{ cm}^2 <> 5
    18 dollars <> 18
    15 <> 15^{\text{th}}
    30^\circ <> \frac{\pi}{6}
    \text{(B)} <> B
    \textbf{East} <> \text{east}
    \sqrt{18} <> 3\sqrt{2}
    \frac{1}{\sqrt{2}} <> \frac{\sqrt{2}}{2}
    3^{-60} <> \frac{1}{3^{60}}
    2^{10} <> 1024
    (-1)^{1000000} <> 1
    (x+1)^2 <> x^2+2x+1
    (1+i)^2 <> 2i
    x = 5 <> 5
    5 <> x = 5
    2x - y + 1 = 0 <> y = 2x + 1
    f(m) = 2m + \max(m, 1) <> f(n) = 2n + \max(n, 1)
    9, 4 <> 4 and 9
    100,200 <> 200,100
    y=2, x=1 <> x=1, y=2
    x=1, y=2 <> (1, 2)
    \{1, 2\} <> 2, 1
    1 + \sqrt{2}, 1 - \sqrt{2} <> 1 \pm \sqrt{2}
    (1, 2, 3) <> \begin{pmatrix} 1 \\ 2 \\ 3 \end{pmatrix}
    \begin{bmatrix} .5 & 0 \\ 0 & 1 \end{bmatrix} <> \begin{pmatrix} 1/2 & 0 \\ 0 & 1 \end{pmatrix}
    0.5 \le x < 8 <> [\frac{1}{2}, 8)
    x \in [-2, 7] <> [-2, 7]
    (-\infty, 1) \cup (2, \infty) <> x < 1 \text{ or } x > 2
    (0, 1) \cup (1, 3) <> \{t \mid 0 < t < 3\} \setminus \{1\}
    52 <> 52_8
    [1, 100] <> [1,100]
    1 \le x \le 100 <> [1,100]
    (1, 234) <> (1,234)
    2(3) <> 6
    (2)(3) + \log_2(8) <> 9
    2(x - 1)(x + 1) <> 2x^2 - 2
    x = 1\frac{1}{2} + \log_2 4 <> 3.5
    \varnothing <> \{\}
    1,024 <> 2^{10}
    10^6 <> 1,000,000
    3\binom{4}{2} <> 18
    \sin 30^\circ <> 0.5
    2\cos(20^{\circ}) <> 2\sin 70^\circ
    \cot{10^\circ} <> \cot 10^\circ
    0.\overline{3} <> \frac13
    -1.2\overline{34} <> -\frac{611}{495}
    \textbf{(C) }113 <> 113
    \textbf{(C)}\ 113 <> C
    \color{red}{5} <> 5
    \mathbf{\frac{1}{2}} <> ½
    2\pi <> 2*pi
    x^2 <> x**2
    3\text{i} <> 3i
    y=2, x=1 <> (1, 2)
""")

UNEQUAL = table(r"""
    3 <> 3\sqrt{2}
    9 <> 4 and 9
    4, 9 <> 9
    \frac{1}{3^{60}} <> \frac{1}{3^{61}}
    \frac{\pi}{3^{60}} <> \frac{\pi}{3^{61}}
    (1, 3^{-60}) <> (1, 3^{-61})
    [0, 3^{-60}] <> [0, 3^{-61}]
    x = 3^{-60} <> 3^{-61}
    x \cdot 10^{-30} <> x \cdot 10^{-31}
    10^{-30} <> 0
    \pi \cdot 10^{-30} <> 1 - 1
    0.0000001 <> 0.0000002
    1.0 \times 10^{-9} <> 2.0 \times 10^{-9}
    0.000000 <> \frac{1}{3000000}
    12345678901234567890 <> 12345678901234567891
    2.9999999 <> 3
    0.33 <> \frac{1}{3}
    3.14 <> \pi
    -5 <> 5
    1 0 <> 10
    5! <> 5
    2m <> 2
    2R <> 2r
    5 million <> 5
    5\text{ or more} <> 5
    5\text{ cm} <> 5\text{ km}
    4:30\text{ p.m.} <> 4:30\text{ a.m.}
    0.5\% <> 50
    \text{seat} <> \text{east}
    on <> no
    2:15 <> 4:30
    1234 <> (1,234)
    1100 <> [1,100]
    1100 <> \{1,100\}
    (1,100] <> 1100
    2 3 <> 6
    2 3 <> 5
    2(3) <> 5
    2\left(\frac{1}{2}\right) <> 2.5
    52_9 <> 52_8
    (2, 1) <> (1, 2)
    (1, 2) <> [1, 2]
    1, 2 <> [1, 2]
    (1, 2) <> \{1, 2\}
    1, 1, 2 <> 1, 2, 2
    x=2, y=1 <> x=1, y=2
    y = 1 <> x = 1
    1 <> 2x + z = 1
    y > 1 <> x > 1
    x \ge 1 <> x > 1
    x > 5 <> 5
    x^2 < 1 <> (-1, 1)
    x < 1 \text{ and } x > 2 <> x < 1 \text{ or } x > 2
    1 + \sqrt{2} <> 1 \pm \sqrt{2}
    |x| <> x
    1/0 <> 0
    9^{9^{9^9}} <> 4
    99999999! <> 4
    1e999999999 <> 4
    3\binom{4}{2} <> 9
    3\left[2\right] <> 5
    \sin 30^\circ <> \sin 30
    0.\overline{3} <> 0.3
    (A) 5 <> (B) 5
    (A) 5, (B) 6 <> A
    3\text{i} <> 3
    5\text{k} <> 5
    y=2, x=1 <> (2, 1)
""")


@pytest.mark.parametrize(("answer", "label"), EQUAL)
def test_equal_answers(math, answer, label):
    assert grade(math, rf"So \boxed{{{answer}}}.", label).verdict == Verdict.correct


@pytest.mark.parametrize(("answer", "label"), UNEQUAL)
def test_unequal_answers(math, answer, label):
    result = grade(math, rf"So \boxed{{{answer}}}.", label)
    assert (result.reward, result.verdict) == (0, Verdict.wrong)


@pytest.mark.parametrize(
    ("reward", "response", "label", "state", "verdict"),
    [
        ("math", r"\boxed{5}. Wait, no: \boxed{6}", "6", "", "correct"),
        ("math", r"\boxed{6}. Wait, no: \boxed{5}", "6", "", "wrong"),
        ("math", r"$\boxed{5}$ or $\boxed{6}$", "6", "", "wrong"),
        ("math", r"\(\boxed{4}\) and \(\boxed{9}\)", "9, 4", "", "correct"),
        ("math", r"\[\boxed{5}\] or \[\boxed{6}\]", "6", "", "wrong"),
        ("math", r"\boxed{5} \quad \text{or} \quad \boxed{6}", "6", "", "wrong"),
        ("math", r"\(x = \boxed{4}\) or \(x = \boxed{9}\)", "9, 4", "", "correct"),
        ("math", r"m = \boxed{4}, n = \boxed{2}, and m + n = \boxed{6}", "6", "", "correct"),
        ("math", r"\boxed{0.5} or \boxed{\frac12}", "0.5", "", "correct"),
        ("math", r"\boxed{6}, in \boxed{} as asked.", "6", "", "correct"),
        ("math", r"I will use \boxed{}. The answer is 6", "6", "cut", "cut_off"),
        ("math", "<think>5?</think><answer>6</answer>", "6", "", "correct"),
        ("math", "The answer is 6, because 2 * 3 = 6.", "6", "", "correct"),
        ("math", "It is 5 or 6", "6", "", "no_answer"),
        ("math", "It is not 6", "6", "", "no_answer"),
        ("math", "It could be 4, 5, 6", "6", "", "no_answer"),
        ("math", "The answer is 6 million dollars", "6", "", "wrong"),
        ("math", "The train leaves at 4:30", "30", "", "wrong"),
        ("math", "That makes 2 1/2", "0.5", "", "wrong"),
        ("math", r"so $\boxed 6$", "6", "", "correct"),
        ("math", r"\boxed{}", "6", "", "no_answer"),
        ("math", "2 + 4\n**Answer:** 6\nI hope that the 3 steps help.", "6", "", "correct"),
        ("math", "The answer is $\\frac{1}{2}$. Check it in 2 ways.", "0.5", "", "correct"),
        ("math", "The answer is 6 in all cases.", "6", "", "correct"),
        ("math", "The answer is 5 or 6", "6", "", "wrong"),
        ("math", "The answer is not 6", "6", "", "wrong"),
        ("math", "2 + 4 = 6\nA: 1,006", "1006", "", "correct"),
        ("math", "She pays $5 and then $6.", "6", "", "correct"),
        ("math", r"The side is 3\sqrt{2}", "2", "", "wrong"),
        ("math", "The side is 2^6", "6", "", "wrong"),
        ("math", "The side is 1 + 6", "6", "", "no_answer"),
        ("math", "The side is **6** cm.", "6", "", "correct"),
        ("math", "I have 6.\nBut I give up.", "6", "", "no_answer"),
        ("math", r"\boxed{6} or rather \boxed{6", "6", "cut", "cut_off"),
        ("math", r"The answer is 6", "6", "cut", "cut_off"),
        ("math", r"\boxed{6}. Let me also say th", "6", "cut", "correct"),
        ("math", r"<think>Maybe \boxed{6}, but", "6", "cut", "cut_off"),
        ("math", r"Maybe \boxed{6}, but", "6", "cut opened", "cut_off"),
        ("math", r"Maybe \boxed{6}</think>I cannot tell.", "6", "opened", "no_answer"),
        ("math", r"Maybe \boxed{5}</think>\boxed{6}", "6", "opened", "correct"),
        ("math", r"\boxed{6}", r"\frac{", "", "error"),
        ("math", r"\boxed{???}", "???", "", "error"),
        ("math", r"\boxed{}", "", "", "error"),
        ("math", r"\boxed{0.5}", "\frac{1}{2}", "", "correct"),
        ("deepscaler", r"So \boxed{12}.", "12", "", "no_answer"),
        ("deepscaler", r"Hm.</think>So \boxed{12}.", "12", "", "correct"),
        ("deepscaler", r"###Response So \boxed{12}.", "12", "", "correct"),
        ("deepscaler", r"\boxed{12}</think>It is 12.", "12", "", "no_answer"),
        ("deepscaler", r"</think>\boxed{12}</think>\boxed{13}", "12", "", "wrong"),
        ("deepscaler", r"Hm.</think>So \boxed{12", "12", "cut", "cut_off"),
        ("gsm8k", "#### 8\n" + "And 5 more words follow. " * 16, "8", "", "correct"),
        ("gsm8k", "#### 8.0", "8", "", "correct"),
        ("gsm8k", "#### $1,008.", "1008", "", "correct"),
        ("gsm8k", "#### 8\n#### -8", "8", "", "wrong"),
        ("gsm8k", "#### 8/3", "8", "", "wrong"),
        ("gsm8k", r"It is \boxed{8}", "8", "", "no_answer"),
        ("gsm8k", "#### 8", "8", "cut", "cut_off"),
        ("gsm8k", "#### 8", "eight", "", "error"),
        ("last_number", "3 + 4 = 7.", "7", "", "correct"),
        ("last_number", "7, which is 3 + 4", "7", "", "wrong"),
        ("last_number", "It is -7", "7", "", "wrong"),
        ("last_number", "14-7", "7", "", "correct"),
        ("last_number", "It is 0.7", "7", "", "wrong"),
        ("last_number", "It is 7, and so", "7", "cut", "correct"),
        ("last_number", "It is 3 and", "7", "cut", "cut_off"),
        ("last_number", "Seven", "7", "", "no_answer"),
    ],
)
def test_where_the_answer_is_found(math, reward, response, label, state, verdict):
    with Grader(reward) as other:
        grader = math if reward == "math" else other
        result = grade(grader, response, label, cut="cut" in state, opened="opened" in state)
    assert (result.verdict, result.reward) == (verdict, float(verdict == "correct"))


@given(st.fractions(), st.fractions())
def test_fractions_are_equal_exactly_when_they_are(math, one, other):
    answer = rf"\boxed{{\frac{{{one.numerator * 3}}}{{{one.denominator * 3}}}}}"
    assert grade(math, answer, str(one)).reward == 1
    assert grade(math, answer, str(other)).reward == (one == other)


@pytest.mark.parametrize(
    "piece", [r"\boxed{", "{", "$", "1,", "9", "answer is ", r"\(", "#", " ", r"\text{a}"]
)
@pytest.mark.parametrize("reward", ["math", "deepscaler", "gsm8k", "last_number"])
def test_a_response_that_repeats_itself_to_the_limit_scores_zero(math, reward, piece):
    with Grader(reward) as other:
        result = grade(math if reward == "math" else other, "</think>#### x " + piece * 20_000, "4")
    assert result.verdict in (Verdict.wrong, Verdict.no_answer)


@pytest.mark.slow
def test_published_cases(math, shared):
    cases = [json.loads(line) for line in (shared / "data/grading/cases.jsonl").read_text().splitlines()]
    said = [grade(math, case["response"], str(case["answer"])).reward == 1 for case in cases]
    mistakes = [case for case, correct in zip(cases, said, strict=True) if correct != case["correct"]]
    assert len(mistakes) <= 0.04 * len(cases)
    assert sum(not case["correct"] for case in mistakes) <= 2


@pytest.mark.slow
def test_each_solution_of_math_500_has_its_own_answer_and_not_the_next(math, shared):
    rows = [json.loads(line) for line in (shared / "data/math500/test.jsonl").read_text().splitlines()]
    for row, following in pairwise(rows):
        assert grade(math, row["solution"], row["answer"]).verdict == Verdict.correct
        if row["answer"] != following["answer"].removeprefix("x="):
            assert grade(math, row["solution"], following["answer"]).verdict == Verdict.wrong


@pytest.mark.parametrize(
    ("reward", "counts", "advice"),
    [
        ("deepscaler", {"no_answer": 30, "wrong": 0, "cut_off": 2}, "30 of 32 .* </think>"),
        ("math", {Verdict.cut_off: 32}, "cut off. Raise max_tokens"),
        ("gsm8k", {"no_answer": 32}, "####"),
        ("math", {"error": 32}, "labels"),
        ("mine.py:score", {"wrong": 32}, "too hard"),
    ],
)
def test_zero_rewards_are_explained(reward, counts, advice):
    assert re.search(advice, explain_zero(reward, counts))


def test_every_limit_that_cuts_responses_off_is_named():
    assert "Raise max_tokens or max_turns," in explain_zero(
        "math", {"cut_off": 4}, ["max_tokens", "max_turns"]
    )
