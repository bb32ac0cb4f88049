from support import cli
from tools.probe import main

if __name__ == "__main__":
    cli.run(main)
