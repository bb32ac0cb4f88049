from support import cli
from tools.bench import main

if __name__ == "__main__":
    cli.run(main, memory_advice="lower --batch-size")
