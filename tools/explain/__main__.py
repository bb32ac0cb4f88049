from support import cli
from tools.explain import main

if __name__ == "__main__":
    cli.run(main)
