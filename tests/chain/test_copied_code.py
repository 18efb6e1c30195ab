"""A function's copy gives what the original gives, or says that it cannot."""

import pytest

from milepost.errors import UserError
from milepost.recipe.functions import copy_function, hash_function, load_function

HEAD = "import glob, os, subprocess, sys\nfrom pathlib import Path\nHERE: Path = Path(__file__).parent\n"


@pytest.fixture
def copy_of(tmp_path):
    def copy(expression):
        files = {
            "own/copied.py": f"{HEAD}def score(name):\n    return {expression}\n",
            "own/lists/a.txt": "3",
            "own/tools/script.py": "import sibling\nprint(sibling.VALUE)",
            "own/tools/sibling.py": "VALUE = 3",
            "above.txt": "3",
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        spec = f"{tmp_path}/own/copied.py:score"
        return load_function(copy_function(spec, tmp_path / "run/code/reward", hash_function(spec)))

    return copy


@pytest.mark.parametrize(
    "expression",
    [
        "(HERE / 'lists' / 'a.txt').read_text()",
        "subprocess.run([sys.executable, HERE / 'tools/script.py'], capture_output=True).stdout",
        "3 + len(list(Path(os.devnull).glob('*')))",
    ],
)
def test_what_is_named_in_full_is_there(copy_of, expression, capfd):
    assert int(copy_of(expression)("a")) == 3 and "Warning" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "expression",
    [
        "list((HERE / 'lists').glob('*'))",
        "os.listdir(HERE)",
        "glob.glob(f'{HERE}/../*')",
        "list(os.walk(HERE))",
    ],
)
def test_listing_the_copy_is_an_error(copy_of, expression):
    with pytest.raises(UserError, match="only the files that the code names"):
        copy_of(expression)("a")


@pytest.mark.parametrize(
    "path",
    ["HERE.parent / 'above.txt'", "HERE / 'lists' / f'{name}.txt'", "os.path.join(HERE, 'lists', name)"],
)
def test_a_file_that_the_copy_will_lack_is_warned_of(copy_of, path, capfd):
    copy_of(f"os.path.exists({path})")
    assert "will not find that file" in " ".join(capfd.readouterr().err.split())
