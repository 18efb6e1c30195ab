"""Kinds of response that a grader easily misreads. The cases are model-labelled."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from milepost.grading import Grader, Verdict
from milepost.grading.answers import final_answer
from milepost.grading.exact import Answer
from tests.grading.test_rewards import grade, table

# A response, in which ¶ is a line break; the label that it gives; and a label that it only seems to give.
PROSE = table(r"""
    I first thought the answer is 7, but that counts twice.¶¶## Final Answer¶¶31 <> 31 <> 7
    **Answer**¶- 31¶¶## Check¶The cases sum to 7. <> 31 <> 7
    #### 7. Add the parts¶The total is 31. <> 31 <> 7
    Answer: Let us start with 7 pens.¶She buys 24 more.¶So she has 31 pens. <> 31 <> 7
    \[ \text{Answer: } 31 \] <> 31 <> 3
    Final Answer: 31¶¶Substituting it back, the answer is correct. <> 31 <> correct
    The answer is 31. Note that the answer is odd. <> 31 <> odd
    The answer is 31. If we had 2 boxes, the answer would be 62. <> 31 <> 62
    Final answer: 31¶For 2 boxes the answer is 62. <> 31 <> 62
    So he walks 31 miles.¶¶I hope these 2 steps help! <> 31 <> 2
    The answer is 7. Wait, I forgot the rest. The total is 31. <> 31 <> 7
    Answer: 7¶Correction: 31 <> 31 <> 7
    I got \boxed{7}. That was a mistake.¶Final Answer: 31 <> 31 <> 7
    \boxed{31}. Earlier I made a mistake and got 7. <> 31 <> 7
    \boxed{31}¶The final answer has 2 digits. <> 31 <> 2
    \boxed{\frac13}¶Final answer: 0.33 <> 1/3 <> 0.33
    The answer is 31.¶To check the answer: 31 - 24 = 7. <> 31 <> 7
    It equals $-\boxed{7}$. <> -7 <> 7
    It equals $\boxed{7}\sqrt{3}$. <> 7\sqrt3 <> 7
    The answer is no, because 49 = 7 * 7. <> \text{no} <> 49
    The answer is 31 in base 7. <> 31_7 <> 31_8
    He has 24 + 7 = <<24+7=31>>31 pens. <> 31 <> 7
    The answer is **31** sheep. <> 31 <> 3
    The answer is ~~7~~ _31_. <> 31 <> 7
    The answer is 2**5. <> 32 <> 5
    The rise is **31%** over 7 years. <> 31 <> 7
    The answer is 31 dollars for the 7 tickets. <> 31 <> 7
    He uses 4 2/3 litres. <> 14/3 <> 2/3
    The total is 31 000 euros. <> 31000 <> 0
    The answer is 3 million. <> 3000000 <> 3
    The point is (7, -31). <> (7,-31) <> -31
    The values are $3$, $5$ and $7$. <> 7,5,3 <> 7
    Answer:¶x = 2¶or x = 5 <> 2,5 <> 2
    She saves 24 coins + 7 coins = 31 coins in 2 weeks. <> 31 <> 2
    Hence \begin{align*} y &= 24 + 7 \\¶&= 31.¶\end{align*} <> 31 <> 7
    The answer is 1/3 ≈ 0.33. <> \frac13 <> 0.33
    Answer:¶\[¶\begin{pmatrix}¶2 & 0 \\¶1 & 3¶\end{pmatrix}¶\] <> [[2,0],[1,3]] <> [[2,1],[0,3]]
""")

NOT_SEVEN = r"""
    I don't think the answer is 7.
    The answer is at least 7.
    The answer is a multiple of 7.
    The answer is 7 fewer than before.
    The answer is 7 times the radius.
    The answer is 7 if order matters.
    The answer is 7 hours and 30 minutes.
    The answer is 7. Or maybe 8.
    The answer is 7 (or possibly 8).
    If the answer is 7, the total is odd.
    It is \boxed{6}, or perhaps \boxed{7}.
    The result is not \boxed{7}.
    \boxed{7} is wrong.
    \boxed{7} or 8
    \boxed{7 \text{ is impossible}}
    The answer is 7 for even n and 8 for odd n.
    The answer is 7 degrees below zero.
    The answer is 7. But that ignores the order, so we get 14.
    You might expect that the answer is 7. It is 8.
    So x is 8. It took 7 steps.
    \boxed{8}; \boxed{7}
    \boxed{x \not= 7}
    \boxed{3x = 7}
    \boxed{|x| = 7}
    \boxed{x^2 + y^2 = 7}
    \boxed{6} \boxed{7}
    \boxed{x + 2 = 7}
    \boxed{7\ldots}
    \boxed{7...}
""".strip().splitlines()

# A boxed answer, a label that equals it, and a label that does not.
SPELLINGS = table(r"""
    4\sqrt(5) <> 4\sqrt{5} <> 20
    g'(t) = 3t <> g'(x) = 3x <> g(t) = 3t
    f(3) = 6 <> 6 <> f(2) = 6
    512 <> 2**3**2 <> 64
    m + n = 33 <> 33 <> m + n
    \frac{\sqrt6+\sqrt2}{2} <> sqrt(2 + sqrt(3)) <> sqrt(2) + sqrt(3)
    \sin^2 x <> sin(x)^2 <> sin(x^2)
    e^{-x} + |x| <> exp(-x) + abs(x) <> exp(x) + abs(x)
    120 <> C(10,3) <> C(10,2)
    3 <> log(8, 2) <> log(8)
    10^{-5} <> 1e-5 <> 1e5
    5r⁵ <> 5*r**5 <> 5*r
    (-\infty, 2) \cup (3, \infty) <> (-oo, 2) U (3, oo) <> (-oo, 2] U (3, oo)
    0.333\ldots <> 1/3 <> 0.333
    \left[\begin{array}{cc} 1 & 2 \\ 3 & 4 \end{array}\right] <> Matrix([[1, 2], [3, 4]]) <> [1 3; 2 4]
    \begin{bmatrix} 1 & 2 \\ 3 & 4 \end{bmatrix}^T <> [1 3; 2 4] <> [1 2; 3 4]
    \langle 1, 2 \rangle <> \begin{pmatrix} 1 \\ 2 \end{pmatrix} <> \begin{pmatrix} 2 \\ 1 \end{pmatrix}
    (1, 2)^T <> \begin{pmatrix} 1 \\ 2 \end{pmatrix} <> \begin{pmatrix} 1 & 2 \end{pmatrix}
    2\mathbf{i} - \mathbf{k} <> Matrix([2, 0, -1]) <> Matrix([2, -1, 0])
    2,500\pi <> 2500\pi <> 500\pi
    12,50,000 <> 1250000 <> 12
    3{,}5 <> 3.5 <> 35
    15 \text{ sq cm} <> 15\text{ centimeters}^2 <> 15\text{ cm}
""")


@pytest.fixture(scope="module")
def math():
    with Grader("math") as grader:
        yield grader


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    PROSE + [(rf"\boxed{{{answer}}}", *labels) for answer, *labels in SPELLINGS],
)
def test_a_response_gives_one_label_and_not_the_tempting_other(math, response, right, wrong):
    response = response.replace("¶", "\n")
    assert grade(math, response, right).verdict == Verdict.correct
    assert grade(math, response, wrong).verdict == Verdict.wrong


@pytest.mark.parametrize("response", NOT_SEVEN)
def test_a_value_that_is_not_asserted_earns_nothing(math, response):
    assert grade(math, response.strip(), "7").verdict in (Verdict.wrong, Verdict.no_answer)


@pytest.mark.parametrize(
    "separator", [" ", "\u00a0", "\u2009", "\u202f", "'", "_", "~", r"\thinspace ", "{,}"]
)
def test_grouped_digits_are_one_number_on_either_side(math, separator):
    grouped = f"7{separator}300"
    assert grade(math, r"\boxed{7300}", grouped).reward == 1
    assert grade(math, rf"\boxed{{{grouped}}}", "7300").reward == 1
    assert grade(math, rf"\boxed{{{grouped}}}", "300").reward == 0


def test_a_revision_that_was_cut_off_is_no_answer(math):
    response = "\\boxed{7}. That is wrong.\nFinal answer: 3"
    assert {grade(math, response, label, cut=True).verdict for label in "73"} == {Verdict.cut_off}


PIECES = [
    *["\n", " ", "a", "1 ", "1, ", "x=", "(", "[[1],", "$a ", "**a ", "_a ", "\\", "\\[", "sqrt(", "^("],
    *["answer is ", "\nAnswer:", "\n#", "wait ", "1 or ", r"\begin{pmatrix}", r"\text{", "A) 1", "- 1\n"],
]


def read(response):
    answer = final_answer("math", response, cut=False, opened_thinking=False)
    return Answer.read(answer or "").key


@pytest.mark.parametrize("piece", PIECES)
def test_long_or_nested_text_is_read_quickly(piece):
    """This part runs outside the worker, where no timeout guards it. The slowest takes about 0.1 s."""
    for frame in ("#", "The answer is 1#", r"\boxed{#}", r"\boxed{1} # Final answer: 2"):
        for length in (1900, 100_000):
            began = time.process_time()
            read(frame.replace("#", piece * (length // len(piece))))
            assert time.process_time() - began < 1


@given(st.lists(st.sampled_from([*PIECES, *")]}&;≈/0", r"\boxed{", r"\end{pmatrix}"]), max_size=15))
def test_no_text_raises(pieces):
    read("".join(pieces))
