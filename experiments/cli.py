"""The `collab-rlhf` command."""

import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

import tyro

from collab_rlhf.errors import CollabError
from collab_rlhf.experiments import commands, reward_commands
from collab_rlhf.text import printable

COMMANDS: dict[str, Any] = {
    "compare": commands.Compare,
    "train": commands.Train,
    "evaluate": commands.Evaluate,
    "generate": commands.Generate,
    "export": commands.Export,
    "report": commands.Report,
    "score": reward_commands.Score,
    "fit-reward": reward_commands.FitReward,
    "disputes": reward_commands.Disputes,
}


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"Note: {printable(record.getMessage())}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    command = tyro.extras.subcommand_cli_from_dict(
        COMMANDS,
        prog="collab-rlhf",
        description="Fine-tune a language model with RL, against a reward model or a committee.",
        args=arguments,
        config=(tyro.conf.FlagCreatePairsOff,),
    )
    logging.getLogger("collab_rlhf").handlers = [_Notes()]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    sys.path.append(os.getcwd())  # noqa: PTH109 - so that `module:name` finds the user's files
    try:
        command.run()
    except (CollabError, OSError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped. A training run goes on with: train --resume RUN", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
