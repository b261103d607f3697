"""The `mpicoll` command. Each subcommand is imported only when it is asked for."""

import importlib

import click

from mpicoll._version import __version__

COMMANDS = {
    "info": "mpicoll.check.command:info",
    "check": "mpicoll.check.command:check",
    "bench": "mpicoll.bench.command:command",
    "conformance": "mpicoll.conformance.command:command",
    "stress": "mpicoll.stress.command:command",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, name = COMMANDS[cmd_name].split(":")
        return getattr(importlib.import_module(module), name)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Collective communication for Python over MPI.

    Exit status: 0 success, 1 a failed check, 2 wrong usage, 3 something unavailable, 4 too slow.
    """
