"""An export's folder holds the whole old model or the whole new one, whatever happens."""

import errno
import itertools
import os
import shutil
import sys
from pathlib import Path

import pytest
from helpers import refused, run
from test_import_and_export import save_stock_model

from extras.huggingface import staging
from tools import export


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.mark.parametrize("folder", ["stock", "."])
def test_overwrite_keeps_a_users_files_and_none_of_the_former_model(corpus, checkpoints, monkeypatch, folder):
    save_stock_model("Bert", "MaskedLM", corpus)
    Path("stock/added_tokens.json").write_text('{"kittens": 14}')
    Path("stock/notes.txt").write_text("mine")
    run(export.main, checkpoints["mlm"], "fresh")
    expected = contents("fresh") | {"notes.txt": b"mine"}
    if folder == ".":  # which cannot change places with another
        monkeypatch.chdir("stock")
    run(export.main, checkpoints["mlm"], folder, "--overwrite")
    assert contents(folder) == expected and not list(Path().rglob(".*"))


def test_overwrite_never_replaces_an_input(corpus, checkpoints):
    save_stock_model("Bert", "MaskedLM", corpus)
    Path("link").symlink_to("stock")
    assert "being read" in refused(export.main, "stock link --overwrite")
    assert "holds a run" in refused(export.main, checkpoints["mlm"], checkpoints["mlm"].parent, "--overwrite")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux exchanges two folders in one step")
def test_the_folder_is_whole_after_each_change_to_a_file(checkpoints, monkeypatch):
    for name, path in checkpoints.items():
        run(export.main, path, name)
    old, new = contents("mlm"), contents("shuffle_random")
    seen = []

    def watched(call):
        return lambda *arguments, **options: (call(*arguments, **options), seen.append(contents("mlm")))[0]

    for name in ("replace", "rename", "unlink", "link", "rmdir"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    run(export.main, checkpoints["shuffle_random"], "mlm --overwrite")
    assert [state for state, _ in itertools.groupby(seen)] == [old, new]


def test_after_a_full_disk_or_a_kill_the_same_command_works(checkpoints, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "No space left" in refused(export.main, checkpoints["mlm"], "exported")
    assert not Path("exported").exists()

    run(export.main, checkpoints["mlm"], "whole")
    shutil.copytree("whole", f"exported/{staging.DRAFT}1")  # as a kill leaves it
    run(export.main, checkpoints["mlm"], "exported")
    assert contents("exported") == contents("whole") and not list(Path("exported").glob(".*"))
