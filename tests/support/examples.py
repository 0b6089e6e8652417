"""Running an example's short form in this process."""

import contextlib
import io
import json
from pathlib import Path
from types import ModuleType

PNG = b"\x89PNG"


def short_run(example: ModuleType, folder: Path, *flags: object) -> dict:
    """What the example prints with --short --json. It must also have drawn its picture."""
    picture, printed = folder / "picture.png", io.StringIO()
    with contextlib.redirect_stdout(printed):
        example.main(["--short", "--json", "--picture", str(picture), *map(str, flags)])
    assert picture.read_bytes().startswith(PNG)
    return json.loads(printed.getvalue())
