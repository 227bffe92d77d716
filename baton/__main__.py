"""The entry point of the `baton` command."""

import sys


def main() -> None:
    # The import takes long enough for a Ctrl-C to interrupt it, which must not print a traceback.
    try:
        from baton.cli import main as cli
    except KeyboardInterrupt:
        sys.exit(130)
    cli.main()


if __name__ == "__main__":
    main()
