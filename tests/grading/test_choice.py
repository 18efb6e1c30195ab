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


def test_it_agrees_with_mmlu_pros_own_reading(shared):
    """Where a response states no answer, the published letter is a guess."""
    rows = [row.cells for row in read_rows(shared / "data" / "choice" / "mmlu_pro_responses.jsonl", bool)]
    stated = [row for row in rows if "answer is" in row["generated_text"]]
    assert sum(chosen(row["generated_text"]) == row["pred"] for row in stated) >= 0.97 * len(stated) > 170
