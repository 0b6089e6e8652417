"""Install gradvalve as a user would, from a wheel and from git, and train with each install.

Each goes into a new environment outside the checkout. The git install takes the last commit.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(*command: str | Path, **options) -> None:
    subprocess.run(command, check=True, **options)


def check_install(requirement: str, folder: Path) -> None:
    venv.create(folder, with_pip=False)
    python = folder / "bin" / "python"
    pip = sys.executable, "-m", "pip", "--disable-pip-version-check", "--python", python
    run(*pip, "install", "--quiet", "--no-compile", requirement)
    script = shutil.copy(ROOT / "tools" / "installed_step.py", folder)
    # With only the environment on the path, no C compiler can be found.
    environment = os.environ | {"PATH": str(python.parent)}
    run(python, "-I", script, cwd=folder, env=environment)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # The wheel is built from the source distribution, which checks that too.
        run(sys.executable, "-m", "build", "--quiet", "--outdir", scratch / "dist", ROOT)
        (wheel,) = (scratch / "dist").glob("*.whl")
        for label, requirement in {"wheel": str(wheel), "git": f"git+{ROOT.as_uri()}"}.items():
            print(f"{label}: ", end="", flush=True)
            check_install(requirement, scratch / label)


if __name__ == "__main__":
    main()
