import sys


def main() -> None:
    try:
        from baton.cli import main as cli  # takes long enough for a Ctrl-C to land in it
    except KeyboardInterrupt:
        sys.exit(130)
    cli.main()


if __name__ == "__main__":
    main()
