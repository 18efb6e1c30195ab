"""Build hard cases for the `math` reward, as files for bench/grading.py.

python bench/grading_split.py ../shared/data FOLDER

Some cases are published solutions with their marker removed, and the rest are in grading_cases/.
The rules were tuned on tuning.jsonl and held_out.jsonl, the two halves of one seeded shuffle.
unseen.jsonl is only for measuring.
"""

import json
import random
import re
import sys
from pathlib import Path

SEED = 16
WRITTEN = Path(__file__).parent / "grading_cases"


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def written(name, math500):
    for line in (WRITTEN / name).read_text().splitlines():
        if line and not line.startswith("#"):
            sign, label, response = line.split(" <> ")
            label = math500[int(label[1:])]["answer"] if label.startswith("@") else label
            yield response.replace("¶", "\n"), label, sign == "+", "written"


def published(source, solutions, right, wrong, rng):
    """Solutions with their own label, and others whose label is a different number from near their end."""
    rng.shuffle(solutions)
    for text, label in solutions[:right]:
        yield text, label, True, source
    tempting = []
    for text, label in solutions[right:]:
        plain = re.sub(r"[,\\!$ ]", "", label)
        others = [number for number in re.findall(r"\d+", text) if number.lstrip("0") != plain.lstrip("0")]
        if others and re.fullmatch(r"-?\d+", plain):
            tempting.append((text, others[-1], False, source))
    yield from tempting[:wrong]


def unboxed(solution):
    """The braces go too, unless the box holds braces nested more than two deep."""
    inner = r"(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*"
    return re.sub(rf"\\boxed\{{({inner})\}}", r"\1", solution).replace(r"\boxed", "")


def gsm8k(data):
    return [re.sub("<<.*?>>", "", r["answer"]).split("\n#### ") for r in read_rows(data / "gsm8k/test.jsonl")]


def unseen(data, seen, rng):
    """All of MATH-500 and AIME served in tuning, so the published solutions here are GSM8K's."""
    yield from written("unseen.txt", [])
    yield from published("gsm8k", [pair for pair in gsm8k(data) if pair[0] not in seen], 60, 45, rng)


def cases(data, rng):
    math500 = read_rows(data / "math500/test.jsonl")
    yield from written("written.txt", math500)
    yield from published("math500", [(unboxed(r["solution"]), r["answer"]) for r in math500], 50, 40, rng)
    yield from published("gsm8k", gsm8k(data), 40, 30, rng)
    aime = json.loads((data / "aime/aime24_lightr1.json").read_text())
    yield from published("aime", [(r["solution"], r["answer"]) for r in aime], 20, 10, rng)


if __name__ == "__main__":
    data, folder = map(Path, sys.argv[1:])
    rng = random.Random(SEED)
    seen = list(cases(data, rng))
    rng.shuffle(seen)
    new = list(unseen(data, {case[0] for case in seen}, rng))
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in (("tuning", seen[::2]), ("held_out", seen[1::2]), ("unseen", new)):
        rows = [dict(zip(("response", "answer", "correct", "source"), case, strict=True)) for case in part]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"{name}: {len(rows)} cases, {sum(not row['correct'] for row in rows)} of them wrong responses")
