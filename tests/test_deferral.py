import sys
from importlib import import_module

from milepost.deferral import deferring


def test_a_deferred_module_is_imported_by_its_first_call(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("SIZE = 3\ndef double(x): return 2 * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    with deferring("slow_to_import", "sys"):
        double = import_module("slow_to_import").double
        assert import_module("sys") is sys
    assert "slow_to_import" not in sys.modules
    assert double(2) == 4 and sys.modules.pop("slow_to_import").SIZE == 3
