"""A file is written whole or not at all, and text from a file stays text."""

import os
import stat
import subprocess
import sys

import pytest

from plugdnn.backend import printable, replacing


def write(path, content=b"new"):
    with replacing(path) as file:
        file.write(content)


@pytest.fixture
def earlier(tmp_path):
    (path := tmp_path / "earlier").write_bytes(b"old")
    return path


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("name", ["earlier", "new"])
def test_a_failure_leaves_the_folder_as_it_was(earlier, name, error):
    with pytest.raises(error), replacing(earlier.with_name(name)) as file:
        file.write(b"half")
        file.flush()
        raise error
    assert {path: path.read_bytes() for path in earlier.parent.iterdir()} == {earlier: b"old"}


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_the_mode_and_owner_stay(earlier, mode):
    earlier.chmod(mode)
    if os.geteuid() == 0:
        os.chown(earlier, 123, 456)
    before = earlier.stat()
    write(earlier)
    after = earlier.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (
        before.st_mode, before.st_uid, before.st_gid
    )  # fmt: skip
    assert earlier.read_bytes() == b"new"


def test_a_new_file_has_the_usual_mode_and_may_have_the_longest_name(earlier):
    write(path := earlier.with_name("n" * 255))
    assert path.stat().st_mode == earlier.stat().st_mode


@pytest.mark.parametrize("target", ["earlier", "missing"])
def test_a_link_stays_a_link(earlier, target):
    (link := earlier.with_name("link")).symlink_to(target)
    write(link)
    assert link.is_symlink() and earlier.with_name(target).read_bytes() == b"new"


def test_a_read_only_file_is_refused(earlier):
    earlier.chmod(0o444)
    with pytest.raises(PermissionError, match=r"read-only.*earlier"):
        write(earlier)
    assert earlier.read_bytes() == b"old"


def test_errors_name_the_file_or_its_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"/missing'$"):
        write(tmp_path / "missing" / "file")
    (loop := tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match=r"symbolic links.*loop"):
        write(loop)


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(pipe)
        assert reader.read() == b"new"
    assert stat.S_ISFIFO(pipe.stat().st_mode)


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1"])
def test_standard_output_that_goes_to_a_log_is_added_to(earlier, name):
    script = f"""
from plugdnn.backend import replacing
with replacing({name!r}) as file:
    file.write(b" new")
print(" last")
"""
    with earlier.open("ab") as log:
        subprocess.run([sys.executable, "-c", script], stdout=log, check=True)
    assert earlier.read_bytes() == b"old new last\n"


def test_only_what_a_terminal_would_act_on_is_escaped():
    assert printable("a\x1b[2J\x07\r\n\x9b\u202e\udcff") == r"a\x1b[2J\x07\r\n\x9b\u202e\udcff"
    assert printable(plain := r"卷积 é [red]$\alpha$ <b> 'q'") == plain
