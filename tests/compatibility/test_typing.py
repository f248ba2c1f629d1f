import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import ROOT

SAMPLES = [Path(__file__).parent / "typing_samples" / name for name in ("correct.py", "wrong.py")]


def run(*arguments):
    result = subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1 and result.stdout, result.stdout + result.stderr
    return result.stdout


def mypy(folder):
    output = run("mypy", "--strict", "--follow-imports=silent", "--output=json", *SAMPLES)
    found = [json.loads(line) for line in output.splitlines()]
    return {(Path(each["file"]).name, each["line"]): each["message"] for each in found if each["severity"] == "error"}


def pyright(folder):
    settings = folder / "pyrightconfig.json"
    settings.write_text(json.dumps({"typeCheckingMode": "strict", "extraPaths": [str(ROOT)]}))
    # This build of pyright brings its own Node, so it downloads nothing.
    output = run("basedpyright", "--outputjson", "--project", settings, "--pythonpath", sys.executable, *SAMPLES)
    return {
        (Path(each["file"]).name, each["range"]["start"]["line"] + 1): each["message"]
        for each in json.loads(output)["generalDiagnostics"]
        if each["severity"] == "error"
    }


@pytest.mark.timeout(300)
@pytest.mark.parametrize("checker", [mypy, pyright])
def test_a_users_code_checks_and_each_mistake_is_an_error(checker, tmp_path):
    marked = {
        (sample.name, number)
        for sample in SAMPLES
        for number, line in enumerate(sample.read_text().splitlines(), 1)
        if line.endswith("# wrong")
    }
    errors = checker(tmp_path)
    assert {place: text for place, text in errors.items() if place not in marked} == {}
    assert marked - errors.keys() == set()
