"""`firstfault run -- flwr run .`, which needs a SuperLink of its own."""

import re

from federating import EXAMPLE, copy_example, isolated, training, watched
from installed import is_before
from support import line_of, read_report

THREE_NODES = """
[tool.flwr.federations]
default = "here"
here.options.num-supernodes = 3
"""


def test_the_command_waits_for_the_run_and_names_one_fault_with_its_line(tmp_path):
    settings = ["--run-config", "trouble='bad-sample' clients=3"]
    project = copy_example(tmp_path) / "pyproject.toml"
    if is_before("flwr", 1, 28):
        project.write_text(project.read_text() + THREE_NODES)
    else:
        settings += ["--federation-config", "num-supernodes=3"]
    result = watched("--", "flwr", "run", ".", *settings, cwd=tmp_path)
    fault = result.fault
    assert (result.status, fault["code"], fault["op"], fault["sample"]) == (3, "FF0103", "sqrt", 7)
    assert (fault["round"], fault["client"], fault["location"]["file"]) == (2, "1", "digits/task.py")
    assert fault["location"]["line"] == line_of(EXAMPLE / "digits/task.py", "pixels.sqrt()")
    assert result.report["stopped_by"] is None
    assert result.stderr.count("fault[") == 1


def test_a_superlink_that_is_already_running_lends_its_settings_and_is_left_alone(tmp_path):
    script = """
        for try in 1 2 3; do flwr federation simulation-config --num-supernodes 3 && break; done
        ps -eo pid,args > before
        firstfault run --out out -- flwr run . --run-config 'rounds=2 clients=3' > stdout
        echo status $?
        ps -eo pid,args > after
    """
    result = isolated("sh", "-c", script, cwd=copy_example(tmp_path))
    report = read_report(tmp_path / "out")
    assert (report["verdict"], result.stdout.splitlines()[-1]) == ("healthy", "status 0"), result.stderr
    assert [(round["asked"], round["outcome"]) for round in training(report)] == [(3, "aggregated")] * 2
    assert report["coverage"]["frameworks"] == ["flwr", "torch"]
    assert "final accuracy" in result.stderr
    assert "final accuracy" not in (tmp_path / "stdout").read_text()

    def services(name):
        lines = [
            line
            for line in (tmp_path / name).read_text().splitlines()
            if not re.search("ps -eo|defunct|superexec.*:39091", line)
        ]
        return {line.split()[0] for line in lines[1:]}

    assert services("after") == services("before") != set()
