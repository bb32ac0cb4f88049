from support import cli
from tools.compare import main

if __name__ == "__main__":
    cli.run(main)
