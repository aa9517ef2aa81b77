"""Runs `tensorferry doctor`, here or on a made-up host."""

import json
import os
import subprocess
import sys
from typing import NamedTuple

NO_GPU = {"LD_LIBRARY_PATH": "", "CUDA_VISIBLE_DEVICES": ""}
COMMAND = [sys.executable, "-m", "tensorferry", "doctor"]


class Visit(NamedTuple):
    status: int
    output: str
    errors: str

    @property
    def report(self):
        return json.loads(self.output)

    @property
    def paths(self):
        return {path["subject"]: path for path in self.report["paths"]}

    @property
    def statuses(self):
        return {name: path["status"] for name, path in self.paths.items()}

    def about(self, subject):
        """One line for each finding."""
        findings = self.report["machine"] + self.report["paths"]
        return "\n".join(
            "{status}: {detail} -> {advice}".format(**each) for each in findings if each["subject"] == subject
        )


def doctor(*arguments, **environment):
    command = [*COMMAND, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert "Traceback" not in result.stderr, result.stderr
    return Visit(result.returncode, result.stdout, result.stderr)


def _visit(node, arguments, environment):
    return doctor(*arguments, **environment)


def doctor_on(host, *arguments, **environment):
    return host.call("apply", _visit, arguments, environment)


def with_python_hook(folder, source):
    """Variables with which the doctor's probes run `source` as they start."""
    indented = source.replace("\n", "\n    ")
    (folder / "sitecustomize.py").write_text(f"import sys\nif sys.argv[0] == '-c':\n    {indented}\n")
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))}
