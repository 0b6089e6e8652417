import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_grad_and_jit_keep_the_parameters_of_the_function():
    caller = ROOT / "tests" / "support" / "typed_caller.py"
    command = [sys.executable, "-m", "mypy", str(caller)]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert checked.returncode == 0, checked.stdout
