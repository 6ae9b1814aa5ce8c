import json

from typer.testing import CliRunner

from dali_pipelines.cli.app import app


def command(*arguments, status=0):
    """What it printed, on both streams. A traceback fails the test."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output
