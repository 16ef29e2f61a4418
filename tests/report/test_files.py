import errno
import os

import pytest

from hesscli.errors import InputError, LimitError
from hesscli.files import atomic_output, require_writable


def test_a_file_appears_only_when_it_is_whole(tmp_path):
    path = tmp_path / "H.npy"
    with atomic_output(path) as temporary:
        temporary.write_text("whole")
        assert temporary.suffix == ".npy"
        assert not path.exists()
    assert path.read_text() == "whole"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("failure", "seen"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), InputError)],
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, failure, seen):
    path = tmp_path / "H.npy"
    path.write_text("old")
    with pytest.raises(seen), atomic_output(path) as temporary:
        temporary.write_text("half")
        raise failure
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_replacing_a_file_keeps_its_mode_and_the_link_to_it(tmp_path):
    real, link = tmp_path / "real.npy", tmp_path / "link.npy"
    real.touch(0o600)
    link.symlink_to(real)
    with atomic_output(link) as temporary:
        temporary.write_text("new")
    assert link.is_symlink()
    assert real.read_text() == "new"
    assert real.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_input_is_recognised_under_another_name(tmp_path, link):
    model = tmp_path / "model.h5"
    model.touch()
    link(model, tmp_path / "other.h5")
    with pytest.raises(InputError, match="is an input"):
        require_writable(tmp_path / "other.h5", [tmp_path / "absent.csv", model])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("", "a folder"),
        ("absent/H.npy", "no folder"),
        ("pipe", "not a regular file"),
        ("x" * 300, "too long"),
    ],
)
def test_a_path_that_cannot_be_written_is_refused_with_the_cause(tmp_path, name, cause):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match=cause):
        require_writable(tmp_path / name)


def test_a_file_larger_than_the_disk_is_refused_and_the_trial_leaves_nothing(tmp_path):
    with pytest.raises(LimitError, match="free"):
        require_writable(tmp_path / "H.npy", size=10**18)
    assert not list(tmp_path.iterdir())
