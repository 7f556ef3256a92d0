"""The `collab-rlhf` command."""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

import tyro
from tqdm import tqdm

from collab_rlhf import processes
from collab_rlhf.data.text import printable
from collab_rlhf.errors import CollabError, Stopped
from collab_rlhf.experiments.cli import commands, reward_commands
from collab_rlhf.experiments.runs.folder import is_run
from collab_rlhf.experiments.runs.terminal import results, status

COMMANDS: dict[str, Any] = {
    "compare": commands.Compare,
    "train": commands.Train,
    "evaluate": commands.Evaluate,
    "generate": commands.Generate,
    "export": commands.Export,
    "study": commands.Study,
    "report": commands.Report,
    "score": reward_commands.Score,
    "fit-reward": reward_commands.FitReward,
    "disputes": reward_commands.Disputes,
}


FLAGS = (tyro.conf.FlagCreatePairsOff,)


class _Notes(logging.Handler):
    """Each is said once, though a run may build many environments."""

    def __init__(self) -> None:
        super().__init__()
        self.said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (note := record.getMessage()) not in self.said:
            self.said.add(note)
            with tqdm.external_write_mode(sys.stderr):  # which lifts a progress bar out of the way
                status.print(f"Note: {printable(note)}")


def main(arguments: Sequence[str] | None = None) -> int:
    command = tyro.extras.subcommand_cli_from_dict(
        COMMANDS,
        prog="collab-rlhf",
        description="Fine-tune a language model with RL, against a reward model or a committee.",
        args=arguments,
        config=FLAGS,
    )
    logging.getLogger("collab_rlhf").handlers = [_Notes()]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not is_run("."):  # so that `module:name` finds the user's files
        sys.path.append(os.getcwd())  # noqa: PTH109
    results.quiet = status.quiet = not processes.is_main()
    if getattr(command, "trust_remote_code", False):
        from collab_rlhf.models import loading

        loading.trust()
    try:
        if isinstance(command, commands.Train) and command.config:
            flags = (sys.argv[1:] if arguments is None else arguments)[1:]
            stored = commands.Train.like(command.config)
            command = tyro.cli(commands.Train, args=flags, default=stored, config=FLAGS)
        command.run()
    except (CollabError, OSError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        status.print("Stopped. A training run goes on with: train --resume RUN")
        return 128 + (stop.args[0] if isinstance(stop, Stopped) else signal.SIGINT)
    return 0
