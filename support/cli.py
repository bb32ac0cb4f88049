"""Commands: a frozen dataclass declares the flags, a user's mistake is one line, and a signal to stop can wait."""

import argparse
import codecs
import contextlib
import dataclasses
import enum
import functools
import math
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Flags = dict[str, Any]  # values by the names of their settings
REQUIRED = dataclasses.MISSING
STOP_SIGNALS = [one for one in signal.Signals if one.name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP")]  # Windows: two
ECHO = 0.5  # seconds within which one Ctrl-C may come twice: from the terminal, and passed on by a launcher
stop_requests: dict[int, float] = {}  # each signal that `catching` holds back, and when it first came
ENCODING_HELP = "the files' encoding, such as cp1252, unless a byte-order mark names one (default: UTF-8)"
HAS_EXTRAS = (Path(__file__).parents[1] / "extras").is_dir()  # the paper's path runs without
LINE_EVERY = 100_000  # items, where there is no terminal for a progress bar


class UserError(Exception):
    """Something the user can put right. The message names the cause and the fix."""


class BeyondThePaper(UserError):
    """A flag, a model or a file that only extras/ can take."""


# Flags.


class Role(enum.Enum):
    """What a setting does to a result. support/identity.py goes by this."""

    RESULT = enum.auto()  # changes it, so resuming needs the same value
    INPUT = enum.auto()  # names or describes an input, which counts by its contents
    OTHER = enum.auto()  # changes only the speed, the rounding, or what is shown and written


def option(
    default: Any,
    help: str,
    type: Callable[[str], object] | Sequence[str] = str,
    role: Role = Role.RESULT,
    group: str | None = None,
    only_for: str | None = None,
    **argument: object,
) -> Any:
    """A settings field and its flag. `type` is a parser, a list of choices, or `bool` for a switch.

    `group` is the flag's heading in --help. `only_for` is the one objective or task that reads the flag.
    """
    if type is bool:
        argument["action"] = argparse.BooleanOptionalAction if argument.pop("negatable", False) else "store_true"
    else:
        argument["type" if callable(type) else "choices"] = type
    if only_for:
        help = f"for {only_for}: {help}"
    if default not in (None, False, (), "", REQUIRED) and "(default: " not in help:
        help += f" (default: {show_duration(default) if type is duration else show_value(default)})"
    argument["help"] = help.replace("%", "%%")
    metadata = {"role": role, "group": group, "only_for": only_for, "argument": argument}
    return dataclasses.field(default=default, metadata=metadata)


def named(settings: type, role: Role) -> list[str]:
    """The names of the settings that have this role."""
    return [field.name for field in dataclasses.fields(settings) if field.metadata["role"] is role]


def owners(settings: type) -> dict[str, str]:
    """For each setting that only one objective or task reads, the name of that one."""
    return {field.name: owner for field in dataclasses.fields(settings) if (owner := field.metadata["only_for"])}


def refuse_stray(settings: type, flags: Collection[str], chooser: str, chosen: Collection[str]) -> None:
    """`chosen` are the objectives or tasks that the flag `chooser` names."""
    for name, owner in owners(settings).items():
        if name in flags and owner not in chosen:
            raise UserError(f"{flag(name)} goes with {chooser} {owner}")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def parse(settings: type, description: str | None, argv: Sequence[str] | None = None) -> Flags:
    """The flags that the user typed. The caller fills in the defaults."""
    script = Path(sys.argv[0])
    command = script.parent.name if script.name == "__main__.py" else script.name
    parser = Parser(command, description=(description or "").split("\n\n")[0], allow_abbrev=False)
    group_named = functools.cache(parser.add_argument_group)
    for field in dataclasses.fields(settings):
        group = group_named(field.metadata["group"]) if field.metadata["group"] else parser
        argument = field.metadata["argument"] | {"default": argparse.SUPPRESS}
        if argument.pop("positional", False):
            group.add_argument(field.name, **argument)
        else:
            group.add_argument(flag(field.name), required=field.default is REQUIRED, **argument)
    return with_tuples(vars(parser.parse_args(argv)))


def parse_paper_flags(settings: type, description: str | None, argv: Sequence[str]) -> Flags:
    """As `parse`, for the paper's flags. extras/ may know any other flag or value."""
    if HAS_EXTRAS and {"-h", "--help"}.intersection(argv):
        raise BeyondThePaper("extras/ has more flags to show")
    try:
        return parse(settings, description, argv)
    except UserError as error:
        raise BeyondThePaper(error) from None


def unless_beyond_the_paper(read: Callable[[Sequence[str]], Item], argv: Sequence[str]) -> Item | None:
    """What `read` makes of a command line, or None if extras/ has to take that."""
    try:
        return read(argv)
    except BeyondThePaper:
        if not HAS_EXTRAS:
            raise
        return None


def with_tuples(flags: Flags) -> Flags:
    """argparse and JSON give lists, and a frozen dataclass holds tuples."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in flags.items()}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def checked(convert: Callable[[str], Item], is_valid: Callable[[Item], object], wanted: str) -> Callable[[str], Item]:
    def parse_value(text: str) -> Item:
        with contextlib.suppress(ValueError, LookupError, argparse.ArgumentTypeError):
            if is_valid(value := convert(text)):
                return value
        raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}")

    return parse_value


def at_least(least: int) -> Callable[[str], int]:
    return checked(int, lambda n: least <= n < 2**53, f"a whole number of at least {least}")


UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}

count = at_least(1)
positive = checked(float, lambda x: 0 < x < math.inf, "a number above 0")
fraction = checked(float, lambda x: 0 < x <= 1, "a number above 0 and at most 1")
probability = checked(float, lambda x: 0 <= x < 1, "a number from 0 to below 1")
duration = checked(lambda t: float(t[:-1]) * UNITS[t[-1]], lambda s: 0 < s < math.inf, "a duration: 30s, 10m or 24h")
encoding = checked(lambda t: codecs.lookup(t).name, lambda name: "a".encode(name), "an encoding such as cp1252")
path = checked(os.path.expanduser, str.strip, "a path")


# Running a command.


def run(main: Callable[[], object], memory_advice: str = "use a smaller model or batch") -> None:
    """Run a command, ending with a short message when the cause lies outside the program."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        main()
    except UserError as error:
        fail(str(error))
    except KeyboardInterrupt:
        fail("interrupted", status=130)
    except BrokenPipeError:  # the reader has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would fail too
        sys.exit(141)
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else first_line(error))
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
            fail(f"out of memory: {memory_advice}")
        if re.search("Connection (closed|reset) by peer", str(error)):
            fail("another rank has died; the same command resumes from the last checkpoint")
        raise


def fail(message: str, status: int = 1) -> NoReturn:
    if status == 1 and int(os.environ.get("LOCAL_RANK", 0)) > 0:
        time.sleep(3)  # if rank 0 has the same complaint, torchrun ends this rank first and it is printed once
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)


@contextlib.contextmanager
def catching(*numbers: signal.Signals, at_once: bool = False) -> Iterator[list[int]]:
    """A list to which those signals are added as they arrive, so that the caller can save before it stops.

    A second Ctrl-C, which torchrun passes on as SIGTERM, interrupts the caller. With `at_once` any signal does.
    """
    caught: list[int] = []

    def handle(number: int, frame: object) -> None:
        caught.append(number)
        if number in STOP_SIGNALS:
            stop_requests.setdefault(number, time.monotonic())
        is_second = signal.SIGINT in stop_requests and time.monotonic() - min(stop_requests.values()) > ECHO
        if at_once or (is_second and number in (signal.SIGINT, signal.SIGTERM)):
            raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()  # no other may handle signals
    before = {number: signal.getsignal(number) for number in numbers if is_main}
    for number in before:
        if number.name != "SIGHUP" or before[number] != signal.SIG_IGN:  # nohup stays nohup
            signal.signal(number, handle)
    try:
        yield caught
    finally:
        stop_requests.clear()
        for number, handler in before.items():
            signal.signal(number, handler)


def become_worker() -> None:
    """For a worker process. Signals reach a whole process group and are the parent's to heed; its death ends this."""

    def die_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=die_with_parent, daemon=True).start()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


# Messages.


def is_first_rank() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def note(message: str, every_rank: bool = False) -> None:
    """A line on standard error, from rank 0 alone unless it is about this rank's own machine."""
    if every_rank or is_first_rank():
        print(f"note: {message}", file=sys.stderr)


def say(message: str) -> None:
    """A line on standard output, from rank 0 alone."""
    if is_first_rank():
        with contextlib.suppress(OSError):  # a closed terminal or pipe must not cost a run its last save
            tqdm.write(message)


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def listed(words: Sequence[str], most: int = 10) -> str:
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(word[:60] for word in words[:most]) + rest


def show_value(value: object) -> str:
    """As it is typed after its flag."""
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def show_flags(flags: Flags) -> str:
    return " ".join(f"{flag(name)} {show_value(value)}" for name, value in flags.items())


def show_counts(counts: Mapping[str, int]) -> str:
    """For an account of what was read: those that are not 0, each after a semicolon."""
    return "".join(f"; {count:,} {what}" for what, count in counts.items() if count)


def show_duration(seconds: float) -> str:
    unit = next((unit for unit, size in UNITS.items() if seconds >= 2 * size), "s")
    return f"{seconds / UNITS[unit]:.3g}{unit}"


def counted(items: Iterable[Item], doing: str) -> Iterator[Item]:
    bar = tqdm(items, doing, leave=False, unit=" rows", unit_scale=True, delay=1, disable=None)
    for number, item in enumerate(bar, 1):
        if bar.disable and number % LINE_EVERY == 0:
            print(f"{doing}: {number:,} rows", file=sys.stderr)
        yield item
