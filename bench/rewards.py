"""Times the `code` reward and an async one, and holds `choice` against a published reading.

python bench/rewards.py DATA_DIR

DATA_DIR has code/HumanEval.jsonl.gz, code/mbpp_first200.jsonl and choice/mmlu_pro_responses.jsonl.
"""

import sys
import tempfile
import time
from pathlib import Path

from milepost.data.rows import read_rows
from milepost.grading import Grader
from milepost.grading.choice import chosen
from milepost.grading.code import Tests

SLOW = "import asyncio\nasync def slow(response):\n    await asyncio.sleep(1)\n    return 1\n"


def rows_of(file):
    return [row.cells for row in read_rows(file, bool)]


def timed(reward, samples):
    began = time.monotonic()
    with Grader(reward) as grader:
        futures = [grader.submit(text, "", row, cut=False, opened_thinking=False) for text, row in samples]
        return sum(future.result().reward for future in futures), time.monotonic() - began


def main(data):
    for name in ("HumanEval.jsonl.gz", "mbpp_first200.jsonl"):
        rows = rows_of(data / "code" / name)
        passed, seconds = timed("code", [(f"```python\n{Tests.of(row).solution}\n```", row) for row in rows])
        print(f"{name}: {passed:.0f} of {len(rows)} solutions pass, {len(rows) / seconds:.1f} a second")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "slow.py").write_text(SLOW)
        print(f"512 calls of a second each: {timed(f'{folder}/slow.py:slow', [('', {})] * 512)[1]:.1f} s")
    rows = rows_of(data / "choice" / "mmlu_pro_responses.jsonl")
    for name, some in {
        "all": rows,
        "stated": [row for row in rows if "answer is" in row["generated_text"]],
    }.items():
        print(
            f"choice, {name}: {sum(chosen(row['generated_text']) == row['pred'] for row in some)} of {len(some)} agree"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
