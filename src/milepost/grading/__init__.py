"""From a response and its label to a reward and a verdict."""

from milepost.grading.grader import Grader
from milepost.grading.verdicts import Attempt, Grade, Verdict, explain_zero

__all__ = ["Attempt", "Grade", "Grader", "Verdict", "explain_zero"]
