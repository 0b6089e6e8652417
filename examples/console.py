"""What every example shares at the terminal: flags, progress, results and clean exits.

A script imports this module first, and the optional packages where they are used. So Ctrl-C while
anything loads, or a package that is missing, ends in a single line.
"""

import argparse
import importlib.util
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

SCRIPT = Path(sys.argv[0]).name
INTERRUPTED = 130
EXTRAS = {"torch": "torch", "jax": "jax", "mpi4py": "mpi", "transformers": "gpt2"}


class UsageError(Exception):
    """Something that the user can put right, told in one line."""


class Parser(argparse.ArgumentParser):
    """The flags of every example. `steps` and `short_steps` are the lengths of its two runs."""

    def __init__(self, name: str, description: str, *, steps: int, short_steps: int) -> None:
        super().__init__(prog=f"{name}.py", description=description.split("\n\n")[0])
        self.steps, self.short_steps = steps, short_steps
        self.add_argument("--seed", type=at_least(0), default=0, help="default: 0")
        self.add_argument("--steps", type=at_least(1), help=f"training steps; default: {steps}")
        self.add_argument("--short", action="store_true", help="a brief run, to try things out")
        self.add_argument("--json", action="store_true", help="print one JSON object, no table")
        self.add_argument(
            "--picture",
            type=Path,
            default=Path("output", f"{name}.png"),
            help="the PNG file to draw; default: %(default)s",
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")

    def options(self, arguments: Sequence[str] | None) -> argparse.Namespace:
        """Parse `arguments`, and find out now, not after training, if a file cannot be written."""
        options = self.parse_args(arguments)
        if options.steps is None:
            options.steps = self.short_steps if options.short else self.steps
        if options.picture.suffix.lower() != ".png":
            self.error(f"argument --picture: {options.picture} does not end in .png")
        require("matplotlib", "tqdm")
        prepare_to_write(options.picture)
        return options


def at_least(minimum: int) -> Callable[[str], int]:
    """The type of a flag that takes a whole number."""

    def parse(text: str) -> int:
        if not text.isdecimal() or not minimum <= int(text) < 2**63:
            raise argparse.ArgumentTypeError(f"needs a whole number from {minimum}, not {text!r}")
        return int(text)

    return parse


def require(*modules: str) -> None:
    """Name the extra to install if one of `modules` is missing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            extra = EXTRAS.get(module, "examples")
            install = f"{sys.executable} -m pip install 'gradvalve[{extra}]'"
            raise UsageError(f"{module} is missing: {install}")


def prepare_to_write(path: Path) -> None:
    """Make the folder of `path`."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder: name a file")
    for folder in path.parents:
        if folder.is_file():
            raise UsageError(f"cannot write {path}: {folder} is not a folder")
    path.parent.mkdir(parents=True, exist_ok=True)


def progress(steps: Iterable[Any], description: str, **settings: Any) -> Any:
    """A progress bar over `steps`. It draws on standard error, and only at a terminal."""
    from tqdm import tqdm

    return tqdm(steps, desc=description, disable=None, dynamic_ncols=True, **settings)


def report(options: argparse.Namespace, results: dict, table: Sequence[Sequence[str]]) -> None:
    """Print `results` as JSON, or else `table`, whose first row is its header."""
    if options.json:
        print(json.dumps(results))
        return
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    header, *rows = table
    print()
    for name, *cells in [header, ["-" * width for width in widths], *rows]:
        figures = [cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)]
        print("   ".join([name.ljust(widths[0]), *figures]))
    print(f"\nPicture: {options.picture}")


def run(main: Callable[[], None]) -> None:
    """Call `main`, and turn Ctrl-C and the user's mistakes into one line and a non-zero exit."""
    from gradvalve import CheckpointError

    try:
        main()
    except KeyboardInterrupt as interrupt:
        tell_uncaught(KeyboardInterrupt, interrupt, None)
        sys.exit(INTERRUPTED)
    except (UsageError, CheckpointError, OSError) as error:
        sys.exit(f"{SCRIPT}: {' '.join(str(error).split())}")


def tell_uncaught(kind: type, error: BaseException, traceback: Any) -> None:
    if issubclass(kind, KeyboardInterrupt):
        print(f"{SCRIPT}: {str(error) or 'interrupted'}", file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, traceback)


sys.excepthook = tell_uncaught
