import pytest


@pytest.fixture(autouse=True)
def torch_backend(request):
    """Has `torch.compile` trace and differentiate as ever, but by default generate no C++."""
    if "engine" not in request.fixturenames or request.getfixturevalue("engine").name != "torch":
        yield
        return
    import torch

    with torch.compiler.set_stance(force_backend=request.config.getoption("--torch-backend")):
        yield
    # PyTorch stops compiling a piece of code once it has done so a few times.
    torch.compiler.reset()
