"""`plainbert COMMAND`: the wheel holds the repository's files in one folder, and this runs them as scripts."""

import runpy
import sys
from pathlib import Path

COMMANDS = {name: name for name in ("data", "train", "finetune")}
COMMANDS |= {name: f"tools.{name}" for name in ("bench", "compare", "demo", "download", "explain", "export", "probe")}
USAGE = f"usage: plainbert {{{','.join(COMMANDS)}}} [--help] ..."


def main() -> None:
    command = sys.argv.pop(1) if len(sys.argv) > 1 else None
    if command in ("-h", "--help"):
        print(USAGE)
    elif command in COMMANDS:
        sys.path.insert(0, str(Path(__file__).parent))
        runpy.run_module(COMMANDS[command], run_name="__main__", alter_sys=True)
    else:
        sys.exit(USAGE)


if __name__ == "__main__":
    main()
