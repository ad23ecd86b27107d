"""The `keelrack` command: finds a subcommand, and turns errors into messages and exit codes."""

import gc
import os
import sys
from importlib import import_module

import click
from click.shell_completion import CompletionItem

# Section, then command: its module and its line of help. Modules load on use, so --help stays quick.
COMMANDS = {
    "Try it": {
        "demo": ("demo", "Watch the whole system work on a made-up cluster."),
        "up": ("services.up", "Run every service in one process."),
    },
    "Jobs": {
        "submit": ("jobs.submit", "Submit a job."),
        "jobs": ("jobs.lists", "List waiting, running and recently ended jobs."),
        "cancel": ("jobs.changes", "Cancel jobs."),
        "hold": ("jobs.changes", "Keep jobs from starting."),
        "release": ("jobs.changes", "Let held jobs start."),
        "update": ("jobs.changes", "Give jobs a new priority or time limit."),
        "status": ("jobs.lists", "Show the racks and the queue."),
        "explain": ("jobs.explain", "Say why a job waits, or why it was moved or stopped."),
        "logs": ("jobs.logs", "Show a job's output."),
        "exec": ("jobs.inside", "Run a command or a shell inside a running job."),
        "slurm": ("jobs.slurm", "Thin sbatch, squeue, scancel and sacct, for tools that call them."),
    },
    "Cluster": {
        "nodes": ("jobs.lists", "List nodes, with their jobs and faults."),
        "inventory": ("operate.inventory", "Read racks from a Slurm topology or a Kubernetes node list."),
        "publish": ("operate.publish", "Send an event file."),
        "health": ("operate.health", "Turn NVSentinel, Alertmanager or kernel Xid reports into node events."),
        "breaker": ("operate.breaker", "Show, confirm or drop the health reports that are held."),
        "cordon": ("operate.levers", "Close a node or a rack to new work."),
        "uncordon": ("operate.levers", "Open a node or a rack again."),
        "maintenance": ("operate.maintenance", "Plan, list or cancel maintenance."),
        "pause": ("operate.levers", "Stop issuing commands."),
        "resume": ("operate.levers", "Issue commands again."),
        "policy": ("operate.levers", "Show or change the policy's settings."),
        "team": ("operate.levers", "Show teams' use against their share, or set a team's limits."),
        "defrag": ("jobs.explain", "Show what defrag would move, at what cost."),
    },
    "History": {
        "export": ("history.export", "Write the journal as a file."),
        "replay": ("history.replay", "Rebuild, verify or look into a journal, with no server."),
        "sql": ("history.sql", "Query the capacity history."),
        "report": ("history.report", "Write a month's use, waits and failures as a page with charts."),
        "archive": ("history.archive", "Move old journal segments to compressed files."),
        "restore": ("history.archive", "Bring an export into an empty server."),
    },
    "Planning": {
        "simulate": ("planning.simulate", "Run the reducer against a workload in virtual time."),
        "capacity": ("planning.capacity", "Work out usable nodes by slice size and unavailability."),
        "bench": ("planning.bench", "Measure the speed of this machine's Keelrack."),
    },
    "Services": {
        "scheduler": ("services.roles", "Run a scheduler, leading or on standby."),
        "executor": ("services.roles", "Carry out commands."),
        "projector": ("services.projector", "Keep the DuckDB history."),
        "gateway": ("services.gateway", "Serve HTTP: events, status, webhooks and the dashboard."),
        "agent": ("services.agent", "Run ranks on this node."),
    },
    "Shell": {
        "completion": ("common.completion", "Print the completion script for bash, zsh or fish."),
    },
}
_MODULES = {name: module for section in COMMANDS.values() for name, (module, _) in section.items()}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = getattr(import_module(f"keelrack.cli.{_MODULES[cmd_name]}"), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(name, line) for name, (_, line) in section.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """Click's own would load every command, for its line of help."""
        lines = {name: line for section in COMMANDS.values() for name, (_, line) in section.items()}
        commands = [CompletionItem(name, help=lines[name]) for name in lines if name.startswith(incomplete)]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

    def invoke(self, ctx: click.Context) -> object:
        from keelrack.events.errors import BadInput, KeelrackError, first_error

        try:
            return super().invoke(ctx)
        except (KeelrackError, OSError, ExceptionGroup) as raised:
            from keelrack.cli.common.output import printable

            error = first_error(raised)
            if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has had enough
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                ctx.exit(0)
            if not isinstance(error, KeelrackError | OSError):
                raise
            bad_path = isinstance(error, OSError) and error.filename is not None
            click.echo("\n".join(map(printable, f"keelrack: {error}".split("\n"))), err=True)
            ctx.exit(2 if isinstance(error, BadInput) or bad_path else 1)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="keelrack", message="keelrack %(version)s")
def cli() -> None:
    """Keelrack schedules training jobs on GPU clusters built of NVLink racks."""


def main() -> None:
    # At Python's 700, a module or a batch of rows lives through several collections, and is walked in each.
    gc.set_threshold(50_000)
    try:
        cli(prog_name="keelrack")
    finally:
        gc.freeze()  # or the interpreter walks every module once more on its way out
