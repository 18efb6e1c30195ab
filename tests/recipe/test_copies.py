"""A function's copy has all that the function needs, and the function reaches nothing else."""

import pytest

from milepost.errors import UserError
from milepost.grading import Grader
from milepost.recipe.functions import copy_function, hash_function, load_function

SCORE = "\ndef score(response, label):\n    return value()\n"
WAYS = {
    "sys.path": (
        "import sys, os\nsys.path.insert(0, os.path.join(os.path.dirname(__file__), '..', 'lib'))\n"
        "from far import value",
        "lib/far.py",
    ),
    "sys.path by a name": (
        "import sys\nfrom pathlib import Path\nTOP = Path(__file__).resolve().parents[1]\n"
        "sys.path.append(str(TOP / 'lib'))\nfrom far import value",
        "lib/far.py",
    ),
    "PYTHONPATH": ("from onpath import value", "path/onpath.py"),
    "no __init__.py": ("from plain.inner import value", "own/plain/inner.py"),
    "inside a function": ("def value():\n    import late\n    return late.value()", "own/late.py"),
    "a file beside it": (
        "from pathlib import Path\ndef value():\n    return int((Path(__file__).parent / 'n.txt').read_text()[-2])",
        "own/n.txt",
    ),
}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def grade(spec):
    with Grader(spec) as grader:
        return grader.submit("", "", {}, cut=False, opened_thinking=False).result().reward


@pytest.mark.parametrize("way", WAYS)
def test_what_a_function_reaches_is_hashed_and_copied(way, tmp_path, monkeypatch):
    code, other = WAYS[way]
    write(tmp_path / "own" / "reward.py", code + SCORE)
    write(tmp_path / other, "def value():\n    return 3\n")
    monkeypatch.syspath_prepend(tmp_path / "path")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "path"))
    spec = f"{tmp_path}/own/reward.py:score"
    copy = copy_function(spec, tmp_path / "run" / "code", digest := hash_function(spec))
    write(tmp_path / other, "def value():\n    return 4\n")
    assert hash_function(copy) == digest != hash_function(spec)
    assert grade(copy) == load_function(copy)("", "") == 3


def test_code_that_cannot_be_found_beforehand_is_an_error(tmp_path):
    write(tmp_path / "lib" / "hidden.py", "def value():\n    return 3\n")
    lazily = f"def value():\n    sys.path.extend([{str(tmp_path / 'lib')!r}])\n    return __import__('hidden').value()"
    write(tmp_path / "own" / "reward.py", "import sys\n" + lazily + SCORE)
    spec = f"{tmp_path}/own/reward.py:score"
    with pytest.raises(UserError, match=r"runs .*hidden.py, which could not be found beforehand"):
        grade(copy_function(spec, tmp_path / "code", hash_function(spec)))


def test_a_file_that_is_read_from_elsewhere_is_warned_of(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "n.txt", "3")
    write(tmp_path / "reward.py", "def value():\n    return int(open('n.txt').read())" + SCORE)
    assert grade(copy_function("reward.py:score", tmp_path / "code", hash_function("reward.py:score"))) == 3
    assert "n.txt, which is no part of the run's ID" in capfd.readouterr().err


def test_an_edited_copy_is_refused_and_then_made_again(tmp_path):
    write(tmp_path / "mine.py", "def value():\n    return 3" + SCORE)
    spec = f"{tmp_path}/mine.py:score"
    copy = copy_function(spec, tmp_path / "code", digest := hash_function(spec))
    write(tmp_path / "code" / "mine.py", "def value():\n    return 4" + SCORE)
    with pytest.raises(UserError, match="the run's own copy"):
        grade(copy)
    assert grade(copy_function(spec, tmp_path / "code", digest)) == 3
    assert "return 4" in (tmp_path / "damaged-code" / "mine.py").read_text()


def test_two_functions_of_one_file_share_its_state(tmp_path):
    write(tmp_path / "both.py", "seen = []\ndef one():\n    return seen\ndef two():\n    return seen\n")
    specs = {name: f"{tmp_path}/both.py:{name}" for name in ("one", "two")}
    original = load_function(specs["one"])
    one, two = (load_function(copy_function(s, tmp_path / n, hash_function(s))) for n, s in specs.items())
    assert one() is two() is not original()
    assert load_function(specs["one"]).__code__.co_filename == str(tmp_path / "both.py")


def test_a_copy_loads_after_an_equal_one_has_gone(tmp_path):
    write(tmp_path / "twice.py", "def value():\n    return 3" + SCORE)
    spec = f"{tmp_path}/twice.py:score"
    for name in ("first", "second"):
        assert load_function(copy_function(spec, tmp_path / name, hash_function(spec)))("", "") == 3
        (tmp_path / name).rename(tmp_path / f"{name}-moved")
