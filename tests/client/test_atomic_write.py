"""`write_atomically`."""

import stat

import pytest

from lossd._utils.atomic_write import write_atomically


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o400, 0o664, 0o755], ids=oct)
def test_existing_file_keeps_its_mode(tmp_path, mode):
    path = tmp_path / "output.npy"
    path.write_text("old")
    path.chmod(mode)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert (temporary_path.suffix, get_mode(temporary_path)) == (".npy", 0o600)
        assert path.read_text() == "old"
    assert (path.read_text(), get_mode(path)) == ("new", mode)


def test_new_file_has_default_mode(tmp_path):
    (tmp_path / "reference").touch()
    with write_atomically(tmp_path / "output"):
        pass
    assert get_mode(tmp_path / "output") == get_mode(tmp_path / "reference")


def test_symbolic_link_is_followed(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    with write_atomically(tmp_path / "link") as temporary_path:
        temporary_path.write_text("new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "target").read_text() == "new"


def test_exception_keeps_existing_file_and_removes_temporary_file(tmp_path):
    def write_and_interrupt():
        with write_atomically(path) as temporary_path:
            temporary_path.write_text("new")
            raise KeyboardInterrupt

    path = tmp_path / "output"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_error_names_destination(tmp_path):
    path = tmp_path / "missing" / "output"
    with pytest.raises(FileNotFoundError) as error, write_atomically(path):
        pass
    assert error.value.filename == str(path)
