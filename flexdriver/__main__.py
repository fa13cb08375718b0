"""The entry point. Call-outs go around click: it is slow to load, and its errors are not JSON."""

import sys

from flexdriver._util.commands import OPERATOR_COMMANDS


def main() -> None:
    argv = sys.argv[1:]
    if argv and not argv[0].startswith("-") and argv[0] not in OPERATOR_COMMANDS and "--help" not in argv:
        from flexdriver.flex import callouts

        sys.exit(callouts.main(argv))
    from flexdriver.cli import cli

    cli(prog_name="flexdriver")


if __name__ == "__main__":
    main()
