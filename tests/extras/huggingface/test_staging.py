"""An export's folder never loads as a wrong model, and repeating the command mends it."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from helpers import refused, run
from test_import_and_export import save_stock_model

from extras.huggingface import exporting
from support import files
from tools import export


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


@pytest.mark.parametrize("folder", ["stock", "."])
def test_overwrite_keeps_a_users_files_and_none_of_the_former_model(corpus, checkpoints, monkeypatch, folder):
    save_stock_model("Bert", "MaskedLM", corpus)
    Path("stock/added_tokens.json").write_text('{"kittens": 14}')
    Path("stock/notes.txt").write_text("mine")
    run(export.main, checkpoints["mlm"], "fresh")
    expected = contents("fresh") | {"notes.txt": b"mine"}
    if folder == ".":
        monkeypatch.chdir("stock")
    inode = Path(folder).stat().st_ino
    run(export.main, checkpoints["mlm"], folder, "--overwrite")
    assert Path(folder).stat().st_ino == inode  # so a shell may stand in it
    assert contents(folder) == expected and not list(Path().rglob(".*"))


def test_overwrite_never_replaces_an_input(corpus, checkpoints):
    save_stock_model("Bert", "MaskedLM", corpus)
    Path("link").symlink_to("stock")
    assert "being read" in refused(export.main, "stock link --overwrite")
    assert "holds a run" in refused(export.main, checkpoints["mlm"], checkpoints["mlm"].parent, "--overwrite")


def test_a_kill_at_any_change_leaves_no_mixture_that_loads_and_the_same_command_mends_it(checkpoints, monkeypatch):
    for name, path in checkpoints.items():
        run(export.main, path, name)
    old, new = contents("mlm"), contents("shuffle_random")
    killed = []

    def watched(call):
        def and_copy(*arguments, **options):
            call(*arguments, **options)
            killed.append(shutil.copytree("mlm", f"killed{len(killed)}"))

        return and_copy

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        run(export.main, checkpoints["shuffle_random"], "mlm --overwrite")
    broken = [folder for folder in killed if "config.json" not in contents(folder)]
    assert broken and all(contents(folder) in (old, new) for folder in set(killed) - set(broken))
    for folder in (broken[0], broken[-1]):
        run(export.main, checkpoints["shuffle_random"], folder)
        assert contents(folder) == new


def test_a_second_export_into_a_new_folder_is_refused_and_spoils_nothing(checkpoints, monkeypatch):
    write_model = exporting.write_model

    def beside_another(*arguments):
        assert "another process" in refused(export.main, checkpoints["shuffle_random"], "exported")
        return write_model(*arguments)

    run(export.main, checkpoints["mlm"], "alone")
    monkeypatch.setattr(exporting, "write_model", beside_another)
    run(export.main, checkpoints["mlm"], "exported")
    assert "not empty" in refused(export.main, checkpoints["shuffle_random"], "exported")
    assert contents("exported") == contents("alone")


def test_after_a_full_disk_or_a_kill_the_same_command_works(checkpoints, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "No space left" in refused(export.main, checkpoints["mlm"], "exported")
    assert not Path("exported").exists()

    run(export.main, checkpoints["mlm"], "whole")
    shutil.copytree("whole", f"exported/{files.DRAFT}")  # as a kill leaves it
    run(export.main, checkpoints["mlm"], "exported")
    assert contents("exported") == contents("whole") and not list(Path("exported").glob(".*"))
