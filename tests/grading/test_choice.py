import pytest

from milepost.data.rows import read_rows
from milepost.grading.choice import chosen


@pytest.mark.parametrize(
    ("response", "letters"),
    [
        ("The answer is (C).", "C"),
        ("Option A fails. **Answer:** B", "B"),
        ("The answer is (A). No, wait: the answer is D.", "D"),
        ("So \\boxed{\\text{(b)}}", "B"),
        ("The correct option is C, because (A) is too small.", "C"),
        ("B", "B"),
        ("<answer>B</answer>", "B"),
        ("<answer>\n(B) Paris\n</answer>", "B"),
        ('{"answer": "B"}', "B"),
        ("The answer is (B). Answer (A) is incorrect, as it is too small.", "B"),
        ("The answer is (B), and (A) is wrong.", "B"),
        ("The answer is (B). The incorrect answers are A and C.", "B"),
        ("(B) Paris", "B"),
        ("The answer is A bit unclear", None),
        ("Answer: I think so", None),
        ("<think>The answer is (A).</think>Who knows?", None),
        ("The answer is (A) or (B).", "A, B"),
        ("The answer is (A) Paris or (B) Rome.", "A, B"),
        ("\\boxed{A}, \\boxed{C}", "A, C"),
        ("Answer: A, B, C", "A, B, C"),
        ("(A) Paris\n(B) Rome", "A, B"),
    ],
)
def test_the_letters_that_a_response_chooses(response, letters):
    assert chosen(response) == letters


@pytest.mark.parametrize(
    "words", ["Both (A) and (B)", "A and B", "O(n)", "T cells", "Vitamins A and D", "$F = ma$"]
)
def test_an_options_own_words_name_no_other(words):
    options = ["One", "Two", words]
    assert chosen(f"The answer is (C) {words}.", options) == chosen(f"\\boxed{{(C) {words}}}", options) == "C"
    assert chosen(f"The answer is (C) {words} or (A) One.", options) == "C, A"


def test_it_agrees_with_mmlu_pros_own_reading(shared):
    """Where a response states no answer, the published letter is a guess."""
    rows = [row.cells for row in read_rows(shared / "data" / "choice" / "mmlu_pro_responses.jsonl", bool)]
    stated = [row for row in rows if "answer is" in row["generated_text"]]
    assert sum(chosen(row["generated_text"]) == row["pred"] for row in stated) >= 0.97 * len(stated) > 170
