import subprocess

import pytest

from milepost.errors import UserError
from milepost.launch.job import Launch, read_hostfile
from milepost.launch.site import Site


def site_of(folder, text):
    (folder / "site.yaml").write_text(text)
    return Site.read(folder / "site.yaml")


def test_values_keep_their_spelling(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    site = site_of(tmp_path, "account: 0123\nmax_nodes:\nenvironment: {A: 1, B: $SCRATCH/x}\n")
    assert (site.account, site.environment) == ("0123", {"A": "1", "B": "/scratch/x"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time_limit_minutes: 4:00:00", "time_limit_minutes is '4:00:00'"),
        ("environment: {CUDA: 12.10}", "Put it in quotes"),
        ("acount: x", r"line 1: acount is not a setting. Did you mean account"),
        ("time_limit_minutes: 20", "save_minutes must be below"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        site_of(tmp_path, text)


def test_a_hostfile_names_each_machine_once(tmp_path):
    (file := tmp_path / "hosts").write_text("\ufeff# Two\r\na slots=8\r\na\r\n\r\nb\r\n")
    assert read_hostfile(file) == ["a", "b"]
    file.write_text("n[1-4]")
    with pytest.raises(UserError, match="not the name of one machine"):
        read_hostfile(file)


def test_pyxis_flags_reach_srun_and_the_python_is_the_containers(tmp_path):
    site = site_of(tmp_path, "srun: [--container-image=/images/milepost.sqsh]\nsetup: ulimit -l unlimited")
    [line] = Launch([], 2, None, site, None, "7", None, False)._lines(["node", "folder"])
    assert line[line.index("bash") - 1] == "--container-image=/images/milepost.sqsh"
    assert "ulimit -l unlimited" in line[-1] and line[-1].endswith("exec python -P -m milepost node folder")


@pytest.mark.parametrize(("block", "status"), [("false\necho on", 2), ("if false; then\n:\nfi\nexit 7", 7)])
def test_a_block_of_setup_ends_at_its_first_failure(block, status):
    assert subprocess.call(Site(setup=block).on_a_node("--help")) == status
