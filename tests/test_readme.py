import re
from pathlib import Path


def test_the_example_runs_as_written(capsys):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", readme, re.S)
    exec(code, {"__name__": "readme"})
    assert re.fullmatch(r"name='Ann' age=31\n[0-9]{4}\n", capsys.readouterr().out)
