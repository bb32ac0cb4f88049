"""How a study runs its jobs, shown on small scripts that need no PyTorch."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

from support.cli import UserError
from tools.compare.commands import Command, execute, start

SCRIPT = """
import json, os, pathlib, signal, sys, time

def wait_for(name):
    deadline = time.monotonic() + 30
    while not os.path.exists(name):
        assert time.monotonic() < deadline
        time.sleep(0.01)

def save(*_):
    pathlib.Path(name + ".saved").touch()
    sys.exit()

*flags, name, action = sys.argv[1:]
signal.signal(signal.SIGTERM, save)
print(name, "begins", flush=True)
pathlib.Path(name).write_text(json.dumps([os.environ.get("OMP_NUM_THREADS"), flags]))
exec(action)
print(name, "ends", file=sys.stderr)
"""


def job(name, action="", **facts):
    Path("job.py").write_text(SCRIPT)
    return Command("job.py", [name, action], **facts)


def test_side_by_side_jobs_share_the_machine_and_keep_their_lines_together(capsys, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    execute("stage", [job("a", "wait_for('c')"), job("b", "wait_for('a')"), job("c")], slots=2)
    seen = [json.loads(Path(name).read_text()) for name in "abc"]
    assert seen == [["3", ["--device", f"cuda:{gpu}"]] for gpu in (0, 1, 1)]
    out = capsys.readouterr().out
    assert all(f"# stage {n} of 3 has ended\n{name} begins\n{name} ends\n" in out for n, name in enumerate("abc", 1))


def test_one_at_a_time_a_job_has_the_whole_machine_and_a_finished_one_is_skipped(capsys):
    Path("done").touch()
    execute(
        "stage",
        [job("a", final=Path("done")), job("b", "time.sleep(0.2); open('late', 'w')"), job("c", "open('late')")],
    )
    assert not Path("a").exists() and "skipped, since done is there" in capsys.readouterr().out
    assert json.loads(Path("c").read_text()) == [os.environ.get("OMP_NUM_THREADS"), []]


def test_after_a_failure_running_jobs_finish_and_no_other_starts(capsys):
    slow = job("b", "wait_for('a'); time.sleep(1)")
    with pytest.raises(UserError, match="stopped in stage 1 of 3; the same command continues"):
        execute("stage", [job("a", "sys.exit('the cause')"), slow, job("c")], slots=2)
    out = capsys.readouterr().out
    assert "the cause" in out and "b ends" in out and not Path("c").exists()


def test_a_job_that_leaves_early_stops_the_study():
    with pytest.raises(UserError, match="stopped in stage 1 of 2"):
        execute("stage", [job("a", final=Path("day5.pt")), job("b")])
    assert not Path("b").exists()


def test_a_request_to_stop_reaches_every_running_job():
    asking = job("b", "wait_for('a'); os.kill(os.getppid(), signal.SIGTERM); wait_for('never')")
    with pytest.raises(UserError, match="the same command continues"):
        execute("stage", [job("a", "wait_for('never')"), asking, job("c")], slots=2)
    assert Path("a.saved").exists() and Path("b.saved").exists() and not Path("c").exists()


def test_a_trial_on_two_ranks_is_not_sent_to_one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(subprocess, "Popen", lambda words, **options: words)
    assert "--device" not in start("trial", Command("train.py", [], ranks=2, trial=Path("trial")), 0, 1).process
