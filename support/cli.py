"""Command lines: a frozen dataclass declares the flags, and a user's mistake is one line on standard error."""

import argparse
import codecs
import dataclasses
import math
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

REQUIRED = dataclasses.MISSING


class UserError(Exception):
    """Something the user can put right. The message names the cause and the fix."""


def option(default: Any, help: str, type: Callable[[str], Any] | Sequence[str] = str, **argument: Any) -> Any:
    """A settings field and its flag. `type` is a parser, a list of choices, or `bool` for a switch."""
    if type is bool:
        argument["action"] = argparse.BooleanOptionalAction if argument.pop("negatable", False) else "store_true"
    else:
        argument["type" if callable(type) else "choices"] = type
    if default not in (None, False, (), "", REQUIRED):
        help += f" (default: {' '.join(map(str, default)) if isinstance(default, tuple) else default})"
    return dataclasses.field(default=default, metadata={"help": help.replace("%", "%%"), **argument})


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def parse(settings: type[Any], description: str | None, argv: Sequence[str] | None = None) -> dict[str, Any]:
    """The flags that the user gave, by field name. The caller lays them over its defaults."""
    parser = Parser(description=(description or "").split("\n\n")[0], allow_abbrev=False)
    for field in dataclasses.fields(settings):
        argument = {**field.metadata, "default": argparse.SUPPRESS}
        if argument.pop("positional", False):
            parser.add_argument(field.name, **argument)
        else:
            parser.add_argument(flag(field.name), required=field.default is REQUIRED, **argument)
    given = vars(parser.parse_args(argv))
    return {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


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
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else first_line(error))
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
            fail(f"out of memory: {memory_advice}")
        if re.search("Connection (closed|reset) by peer", str(error)):
            fail("another rank has died; the same command resumes from the last checkpoint")
        raise


def fail(message: str, status: int = 1) -> NoReturn:
    if int(os.environ.get("LOCAL_RANK", 0)) > 0:
        time.sleep(3)  # if rank 0 has the same complaint, torchrun ends this rank first and it is printed once
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)


def note(message: str) -> None:
    print(f"note: {message}", file=sys.stderr)


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


# Parsers of flag values.


def checked(convert: Callable[[str], Any], is_valid: Callable[[Any], object], wanted: str) -> Callable[[str], Any]:
    def parse_value(text: str) -> Any:
        try:
            if is_valid(value := convert(text)):
                return value
        except (ValueError, LookupError, argparse.ArgumentTypeError):
            pass
        raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}")

    return parse_value


def at_least(least: int) -> Callable[[str], Any]:
    return checked(int, lambda n: least <= n < 2**53, f"a whole number of at least {least}")


UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}

count = at_least(1)
positive = checked(float, lambda x: 0 < x < math.inf, "a number above 0")
fraction = checked(float, lambda x: 0 < x <= 1, "a number above 0 and at most 1")
probability = checked(float, lambda x: 0 <= x < 1, "a number from 0 to below 1")
duration = checked(lambda t: float(t[:-1]) * UNITS[t[-1]], lambda s: 0 < s < math.inf, "a duration: 30s, 10m or 24h")
encoding = checked(lambda t: codecs.lookup(t).name, lambda name: "a".encode(name), "an encoding such as cp1252")
path = checked(os.path.expanduser, str.strip, "a path")


def show_duration(seconds: float) -> str:
    unit = next((unit for unit, size in UNITS.items() if seconds >= 2 * size), "s")
    return f"{seconds / UNITS[unit]:.3g}{unit}"
