import pytest

from promea.cli import main


@pytest.fixture
def run_cli(capsys):
    """A function that runs `promea ARGUMENTS...` and returns `(status, stdout, stderr)`."""
    return lambda *arguments: (main([str(argument) for argument in arguments]), *capsys.readouterr())
