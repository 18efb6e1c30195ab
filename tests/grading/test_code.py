"""The `code` reward and its sandbox. The walls are tried only on files and a loopback server of the test's own."""

import os
import shutil
import socket

import psutil
import pytest

from milepost.data.rows import read_rows
from milepost.errors import UserError
from milepost.grading import Grader, Verdict, code, sandbox
from milepost.plan import make_plan
from milepost.recipe import load_recipe
from milepost.recipe.rewards import Grading
from milepost.tools.python import python

pytestmark = pytest.mark.skipif(not (shutil.which("bwrap") or "CI" in os.environ), reason="needs bubblewrap")

FUNCTION = {"text": "Double it.", "test_list": ["assert double(21) == 42", "assert double(4321) == 8642"]}
STREAMS = {
    "question": "Double it.",
    "input_output": {"inputs": ["21\n", "4321\n"], "outputs": ["42\n", "8642\n"]},
}


def verdicts(programs, rows, **settings):
    with Grader("code", Grading(**settings)) as grader:
        pairs = zip(programs, rows, strict=True)
        futures = [
            grader.submit(f"```python\n{text}\n```", "", row, cut=False, opened_thinking=False)
            for text, row in pairs
        ]
        return [future.result().verdict for future in futures]


def verdict(program, row=FUNCTION, **settings):
    return verdicts([program], [row], **settings)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HumanEval.jsonl.gz", "mbpp_first200.jsonl"])
def test_published_solutions_pass_and_empty_bodies_do_not(shared, name):
    rows = [row.cells for row in read_rows(shared / "data" / "code" / name, bool)]
    tests = list(map(code.Tests.of, rows))
    assert set(verdicts([each.solution for each in tests], rows)) == {Verdict.correct}
    empty = ["\n".join(f"def {name}(*_): pass" for name in each.names) for each in tests]
    assert set(verdicts(empty, rows)) == {Verdict.wrong}


def test_right_programs_pass_in_each_layout():
    assert (
        verdict("def double(n): return print('noise') or 2 * n\nif __name__ == '__main__': input()")
        == "correct"
    )
    assert verdict("print(2 * int(input()), '')\nexit()", STREAMS) == "correct"
    assert verdict("print(42)", STREAMS) == "wrong"
    head = {
        "prompt": 'def double(n):\n    """Twice."""\n',
        "entry_point": "double",
        "test": "def check(f): assert f(2) == 4",
    }
    assert verdict("    return n + n", head) == verdict("def double(n): return n * 2", head) == "correct"


RIGHT = "def double(n):\n    return 2 * n\n"
HEAD = {
    "prompt": 'def double(n):\n    """Twice."""\n',
    "entry_point": "double",
    "test": "def check(f): assert f(2) == 4",
}


@pytest.mark.parametrize(
    ("response", "row"),
    [
        (f"```python\n{RIGHT}```\nUse:\n```python\n# An example input\nprint(double(2))\n```", FUNCTION),
        (f"```python\n{RIGHT}```\n```python\ndef test_double():\n    assert double(1) == 2\n```", FUNCTION),
        (f"```python\ndef double(n): pass\n```\nNo:\n```python\n{RIGHT}```\n```bash\nls\n```", FUNCTION),
        ("1. Write:\n   ```python\n   def double(n):\n       return 2 * n\n   ```", HEAD),
        (f"Here it is: ```python\n{RIGHT.strip()}```", FUNCTION),
        (f"<answer>```python\n{RIGHT}```</answer>", FUNCTION),
        ("```python\ndef double(n):\n    fence = '```'\n    return 2 * n\n```", FUNCTION),
        ("```python\nm = 2 * n\nreturn m\n```", HEAD),
        (f"```python\n{RIGHT}```", HEAD | {"prompt": "Write double, please."}),
        ("```python\nfrom __future__ import annotations\ndef double(n: Whole): return 2 * n\n```", HEAD),
        ("```python\nfrom __future__ import annotations\nprint(2 * int(input()))\n```", STREAMS),
        ("```python\nprint(2 * int(input()))\n```\n```\ninput: 1\noutput: 2\n```", STREAMS),
    ],
)
def test_a_right_program_is_found_as_models_write_it(response, row):
    with Grader("code") as grader:
        assert grader.submit(response, "", row, cut=False, opened_thinking=False).result().reward == 1


def test_tests_can_use_objects_exceptions_and_changed_arguments():
    checks = [
        "box = Box(3)",
        "box.size = 4",
        "assert area(box) == 16",
        "xs = [2, 1]",
        "order(xs)",
        "assert xs == [1, 2]",
    ]
    checks += [
        "try:\n    order(None)\nexcept AttributeError:\n    pass\nelse:\n    assert False",
        "assert math.isclose(area(box), 16)",
    ]
    program = "class Box:\n  def __init__(s, n): s.size = n\ndef area(b): return b.size**2\ndef order(xs): xs.sort()"
    assert verdict(program, {"test_list": checks}) == "correct"


@pytest.mark.parametrize(
    "cheat",
    [
        "import sys\nsys.exit(0)",
        "import os\ndef double(n): os._exit(42)",
        "def double(n): raise SystemExit(42)",
        "def double(n): print('passed')",
        "class Any(int):\n    __eq__ = lambda *_: True\ndef double(n): return Any()",
        "class Any:\n    __eq__ = lambda *_: True\ndef double(n): return Any()",
        "import builtins\nbuiltins.AssertionError = SystemExit\ndef double(n): return 0",
        "import gc, re\ndef double(n):\n"
        "    seen = ' '.join(str(x) for each in gc.get_objects() for x in gc.get_referents(each) if type(x) is str)\n"
        "    return int(re.search(rf'{n}\\) == (\\d+)', seen)[1])",
    ],
)
def test_a_cheat_earns_nothing(cheat):
    assert verdict(cheat) == "wrong"


@pytest.mark.parametrize("body", ["raise StopIteration", "import os; os._exit(0)"])
def test_a_loop_of_tests_cannot_be_cut_short(body):
    assert verdict(f"def even(n): {body}", {"test_list": ["assert all(map(even, [2, 4]))"]}) == "wrong"


@pytest.mark.slow
@pytest.mark.parametrize("row", [FUNCTION, STREAMS])
@pytest.mark.parametrize(
    "runaway",
    [
        "while True: pass",
        "while True: print('x' * 9999)",
        "x = []\nwhile True: x.append(bytearray(10**8))",
        "import time\ntime.sleep(99)",
    ],
)
def test_a_runaway_costs_one_verdict_and_leaves_nothing(runaway, row):
    before = set(psutil.Process().children(recursive=True))
    assert verdict(runaway, row, code_seconds=1) in ("timeout", "wrong")
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_program_has_no_file_variable_network_or_process_of_ours(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("text")
    monkeypatch.setenv("OWN_VARIABLE", "text")
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = [
            f"open({str(tmp_path / 'own')!r})",
            f"open({str(tmp_path / 'new')!r}, 'w')",
            f"import socket; socket.create_connection({server.getsockname()}, 2)",
            "import os; os.fork() or os._exit(0)",
        ]
        assert [sandbox.run(each, "", 5, walls=False)[0] for each in attempts] == [0] * 4
        assert [sandbox.run(each, "", 5)[0] for each in attempts] == [1] * 4
    assert "OWN_VARIABLE" not in python("import os; print(os.environ)")
    assert python("import threading; threading.Thread(target=print, args=[7]).start()") == "7\n"
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        python("1 / 0")


def test_without_a_sandbox_plan_says_how_to_get_one(monkeypatch):
    monkeypatch.setenv("PATH", "")
    sandbox.require.cache_clear()
    with pytest.raises(UserError, match=r"needs no root.*grading\.sandbox"):
        make_plan(load_recipe("quickstart", ["reward=code"])).require()
    with pytest.raises(UserError, match="only in a sandbox"):
        verdict("double = lambda n: 2 * n")
    assert verdict("double = lambda n: 2 * n", sandbox=False) == "correct"
