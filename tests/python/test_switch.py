"""Which stand-ins a program gets: from `tensorferry run`, from the variable, and in a switched environment."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import tensorferry
from nixl_peer import PEER, PEER_LIBRARIES, needs_peer, run_python
from tensorferry import _switch
from tensorferry.cli.run import SEARCH_PATH, STANDINS

PACKAGE = Path(tensorferry.__file__).parent
ALL = list(_switch.MODULES)
MODULES = [module for modules in _switch.MODULES.values() for module in modules]

# Prints where each module would come from, the version of NIXL, and whether the loader finds our C library by its name.
PROBE = f"""
import ctypes, importlib.metadata, importlib.util, json, sys
assert "tensorferry" not in sys.modules
try:
    ctypes.CDLL("libnixl_capi.so")
except OSError:
    pass
origins = {{module: importlib.util.find_spec(module).origin for module in {MODULES}}}
has_library = "libtensorferry_nixl" in open("/proc/self/maps").read()
print(json.dumps([origins, importlib.metadata.version("nixl"), has_library]))
"""


class Environment:
    """A virtual environment of its own, with this TensorFerry and with modules in place of the real packages."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.python = str(folder / "bin/python")
        self.run = (self.python, "-m", "tensorferry", "run")
        self.switch = (self.python, "-m", "tensorferry", "switch")
        self.site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder}))
        (self.site / "tensorferry").symlink_to(PACKAGE)
        (self.site / "dependencies.pth").write_text("\n".join(each for each in sys.path if each not in SEARCH_PATH))
        # test_wheel.py checks that pip installs these two.
        shutil.copy(Path(__file__).parents[2] / "python/tensorferry.pth", self.site)
        shutil.copy(_switch.__file__, self.site / "_tensorferry_switch.py")
        for module in MODULES:
            file = self.site / f"{module.replace('.', '/')}.py"
            file.parent.mkdir(exist_ok=True)
            file.touch()
        (self.site / "nixl-0.9.dist-info").mkdir()
        (self.site / "nixl-0.9.dist-info/METADATA").write_text("Name: nixl\nVersion: 0.9\n")

    def call(self, *command):
        variables = {name: text for name, text in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run(command, env=variables, cwd=self.site.parent, capture_output=True, text=True, check=False)

    def standins_under(self, *launcher):
        result = self.call(*launcher, self.python, "-c", PROBE)
        assert (result.returncode, result.stderr) == (0, "")
        origins, version, has_library = json.loads(result.stdout)
        ours = [module for module, origin in origins.items() if Path(origin).is_relative_to(STANDINS)]
        names = [name for name in ALL if _switch.MODULES[name][0] in ours]
        assert ours == [module for name in names for module in _switch.MODULES[name]]
        assert (version, has_library) == (("1.5.2", True) if "nixl" in names else ("0.9", False))
        return names


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "a folder's name")


def test_each_module_belongs_to_a_standin():
    found = {file.stem for file in STANDINS.glob("*.py")} | {
        file.parent.name for file in STANDINS.glob("*/__init__.py")
    }
    found |= {f"nccl.{file.parent.name}" for file in STANDINS.glob("nccl/*/__init__.py")}
    assert {module for module in found if not module.startswith("_")} == set(MODULES)


@pytest.mark.parametrize("is_installed", [True, False], ids=["installed", "as with --target"])
def test_run_takes_some_of_the_standins(environment, is_installed):
    if not is_installed:
        (environment.site / "tensorferry.pth").unlink()
    run = environment.run
    assert environment.standins_under() == []
    assert environment.standins_under(*run, "--") == ALL
    assert environment.standins_under(*run, "--only", "deep_ep,nixl", "--") == ["nixl", "deep_ep"]
    assert environment.standins_under(*run, "--", *run, "--except", "nixl", "--") == ALL[1:]


def test_run_survives_a_launcher_that_replaces_variables(environment):
    run = environment.run
    assert environment.standins_under(*run, "--only=nixl", "env", "PYTHONPATH=/a", "LD_LIBRARY_PATH=/b") == ["nixl"]
    assert environment.standins_under(*run, "env", "--unset", _switch.VARIABLE) == ALL


def test_run_puts_the_libraries_first_on_the_loaders_path(environment):
    printed = environment.call("env", "LD_LIBRARY_PATH=/mine", *environment.run, "printenv", "LD_LIBRARY_PATH").stdout
    folders = printed.strip().split(os.pathsep)
    assert (Path(folders[0], "libnixl_capi.so").exists(), folders[-1]) == (True, "/mine")


@pytest.mark.parametrize("is_namespace", [True, False], ids=["a namespace", "a package"])
def test_of_nccl_only_ep_is_replaced(environment, is_namespace):
    for name in ("core.py", *([] if is_namespace else ["__init__.py"])):
        (environment.site / "nccl" / name).touch()
    program = "import ctypes; from nccl import core, ep; ctypes.CDLL('libnccl_ep.so.0'); print(core, ep, sep='\\n')"
    result = environment.call("env", f"{_switch.VARIABLE}=nccl_ep", environment.python, "-c", program)
    assert [str(STANDINS) in line for line in result.stdout.splitlines()] == [False, True], result.stderr


def test_the_environments_own_sitecustomize_still_runs_and_agents_accept_the_variable(environment, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("word = 'mine'")
    program = "import sys, nixl; nixl.nixl_agent('a'); print(sys.modules['sitecustomize'].word)"
    result = environment.call("env", f"PYTHONPATH={tmp_path}", *environment.run, environment.python, "-c", program)
    assert (result.stdout.splitlines()[-1], "STANDINS" in result.stdout + result.stderr) == ("mine", False)


def test_an_environment_is_switched_and_back(environment):
    before = set(environment.site.glob("tensorferry*"))
    assert "switched on for nixl,nixl_ep" in environment.call(*environment.switch, "on", "--except", "deep_ep").stdout
    assert environment.standins_under("env", "--ignore-environment") == [name for name in ALL if name != "deep_ep"]
    assert environment.standins_under("env", f"{_switch.VARIABLE}=none") == []
    assert environment.standins_under("env", f"{_switch.VARIABLE}=deep_ep", *environment.run) == ["deep_ep"]
    assert "switched off" in environment.call(*environment.switch, "off").stdout
    assert environment.standins_under() == []
    assert set(environment.site.glob("tensorferry*")) == before


def test_bad_choices_are_refused_by_name(environment):
    (environment.site / "tensorferry.switch").write_text("dep_ep")
    damaged = environment.call(environment.python, "-c", "import nixl; print(nixl.__file__)")
    assert "tensorferry.switch: 'dep_ep' is not a stand-in" in damaged.stderr
    assert damaged.stdout == f"{environment.site}/nixl.py\n"
    (environment.site / "tensorferry.pth").unlink()
    for command, status, cause in (
        ((*environment.run, "--only", "nixl,", "true"), 2, "'' is not a stand-in; the stand-ins are nixl, nixl_ep"),
        (("env", f"{_switch.VARIABLE}=NIXL", *environment.run, "true"), 2, f"{_switch.VARIABLE}: 'NIXL' is not"),
        ((*environment.switch, "off", "--only", "nixl"), 2, "belong to `tensorferry switch on`"),
        ((*environment.switch, "on"), 1, "did not run tensorferry.pth"),
    ):
        result = environment.call(*command)
        assert (result.returncode, cause in result.stderr) == (status, True), result.stderr


@needs_peer
def test_a_library_that_links_the_real_nixl_loads_after_the_standins_import(tmp_path):
    """Like KVBM's extension, it names two of NIXL's libraries and has no search path for them."""
    library = tmp_path / "linking.so"
    link = ["-Wl,--no-as-needed", "-L", PEER_LIBRARIES, "-lnixl", "-lnixl_build"]
    subprocess.run(["c++", "-shared", "-x", "c++", os.devnull, *link, "-o", library], check=True)
    run_python([str(PEER)], "-c", "")  # Skips where the real one does not load.
    program = f"import ctypes, sys; sys.path.append({str(PEER)!r}); import nixl; ctypes.CDLL({str(library)!r})"
    assert run_python(SEARCH_PATH, "-c", program + "; print(nixl.__file__)").startswith(str(STANDINS))


@pytest.mark.parametrize(("cuda", "major"), [("12.9", 12), ("13.0", 13), (None, 13)])
def test_of_two_installed_builds_pytorchs_is_tried_and_a_broken_one_only_causes_a_warning(environment, cuda, major):
    (environment.site / "torch").mkdir()
    (environment.site / "torch/__init__.py").write_text("raise SystemExit('PyTorch was imported')")
    (environment.site / "torch/version.py").write_text(f"cuda = {cuda!r}")
    for each in (12, 13):
        (environment.site / f".nixl_cu{each}.mesonpy.libs").mkdir()
        (environment.site / f".nixl_cu{each}.mesonpy.libs/libnixl.so").touch()
    result = environment.call("env", f"{_switch.VARIABLE}=nixl", environment.python, "-c", "import nixl")
    assert (result.returncode, "link the installed NIXL will not load" in result.stdout) == (0, True)
    assert f".nixl_cu{major}.mesonpy.libs/libnixl.so" in result.stdout
