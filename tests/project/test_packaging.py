"""The distributions as users get them: built from a copy of the tree, and used outside it."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

from plugdnn import __version__

ROOT = Path(__file__).parents[2]
PLUGINS = ["onednn_like", "arm", "cuda"]
SOURCES = {".c", ".h", ".cu", ".cuh", ".py", ".typed", ".txt", ".json"}
RELEASED = ROOT / "tests/released"
MODEL = RELEASED / "0.2/resnet.safetensors"
LAYER = "mb2ic16oc16ih9kh3ph1"


def run(*command, cwd, status=0):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=inherited, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture
def tree(tmp_path):
    built = shutil.ignore_patterns("__pycache__", "*.egg-info", "*.so", "build")
    for folder in "core", "plugins":
        shutil.copytree(ROOT / folder, tmp_path / "tree" / folder, symlinks=True, ignore=built)
    for file in "pyproject.toml", "README.md", "Makefile":
        shutil.copy(ROOT / file, tmp_path / "tree")
    return tmp_path / "tree"


def sources_in(folder, base):
    walk = os.walk(folder, followlinks=True)
    files = (Path(parent, name) for parent, _, names in walk for name in names)
    return {str(file.relative_to(base)) for file in files if file.suffix in SOURCES}


def build(kind, project, into):
    run(sys.executable, "-m", "build", f"--{kind}", "--no-isolation", "--outdir", into, cwd=project)
    (built,) = into.iterdir()
    return built


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugins_sdist_holds_all_its_sources(tree, tmp_path, plugin):
    project = tree / "plugins" / plugin
    wanted = sources_in(project / f"plugdnn_{plugin}", project)
    wanted |= sources_in(project / "kernels", project)
    with tarfile.open(build("sdist", project, tmp_path / "dist")) as sdist:
        held = {member.name.partition("/")[2] for member in sdist if member.isfile()}
    assert f"plugdnn_{plugin}/py.typed" in wanted
    assert not wanted - held


@pytest.mark.parametrize(
    ("project", "package"),
    [
        (".", "core/plugdnn"),
        ("plugins/cuda", "plugins/cuda/plugdnn_cuda"),
        ("plugins/cuda/cu12", "plugins/cuda/plugdnn_cuda"),
    ],
)
def test_a_pure_wheel_holds_its_whole_package(tree, tmp_path, project, package):
    wanted = sources_in(tree / package, (tree / package).parent)
    with zipfile.ZipFile(build("wheel", tree / project, tmp_path / "dist")) as wheel:
        assert not wanted - set(wheel.namelist())
    assert any(name.endswith("py.typed") for name in wanted)


@pytest.mark.parametrize(
    ("library", "use"),
    [
        ("torch", "import plugdnn.torch"),
        ("onnx", "import plugdnn.onnx"),
        ("onnx", "cli.main(['explain', 'a.onnx'])"),
        ("matplotlib", f"cli.main(['bench', '{LAYER}', '--plot', 'a.png'])"),
    ],
)
def test_a_missing_library_gets_its_cure(tmp_path, library, use):
    (tmp_path / "a.onnx").touch()
    script = f"import sys; sys.modules[{library!r}] = None; from plugdnn import cli; {use}"
    done = run(sys.executable, "-c", script, cwd=tmp_path, status=2 if "cli" in use else 1)
    assert done.stderr.splitlines()[-1].endswith(f"not installed. Run: pip install {library}")


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheels", "git"])
def test_the_core_works_alone_and_each_plugin_adds_its_algorithms(tree, tmp_path, origin):
    if origin == "wheels":
        run("make", "wheels", f"PYTHON={sys.executable}", cwd=tree)
        assert len(list(tree.glob("dist/*.tar.gz"))) == 5
        tags = {wheel.stem.split("-", 2)[2] for wheel in tree.glob("dist/*.whl")}
        assert not any("-linux_" in tag for tag in tags)
        assert any(tag.startswith("cp311-abi3-manylinux") for tag in tags)
        # Each CPU plugin has a wheel for this machine, with or without kernels.
        offers = {n: sorted(tree.glob(f"dist/plugdnn_{n}-*.whl")) for n in PLUGINS}
        requirements = [*tree.glob("dist/plugdnn-*.whl")] + [
            ([w for w in wheels if os.uname().machine in w.name] or wheels[-1:])[0]
            for wheels in offers.values()
        ]
    else:
        author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for command in ["init"], ["add", "."], [*author, "commit", "-m", "A copy"]:
            run("git", *command, cwd=tree)
        url = f"git+{tree.as_uri()}"
        requirements = [url, *(f"{url}#subdirectory=plugins/{name}" for name in PLUGINS)]

    venv.create(home := tmp_path / "venv", with_pip=True)

    def plugdnn(*arguments):
        return json.loads(run(home / "bin/plugdnn", *arguments, "--json", cwd=home).stdout)

    expected = {"generic"}
    for name, requirement in zip(["reference", *PLUGINS], requirements, strict=True):
        run(home / "bin/pip", "install", requirement, cwd=home)
        expected.add(name)
        assert {algorithm["plugin"] for algorithm in plugdnn("algos")} == expected
        advised = {advice["plugin"] for advice in plugdnn("plugins")["install"]}
        assert ("onednn_like" in advised) == (name == "reference")
        (result,) = plugdnn("bench", LAYER, "--dtype", "uint8")["results"]
        assert result["status"] == "ok"
        if name == "onednn_like":
            digest = run(home / "bin/python", RELEASED / "same_bits.py", "cpu", MODEL, cwd=home)
            assert digest.stdout.split() == ["cdc46ab67bb24cc4"]
    assert not result["algo"].startswith("reference.")


def test_the_plugins_and_the_changelog_have_the_cores_version():
    for folder in *PLUGINS, "cuda/cu12":
        project = tomllib.loads((ROOT / "plugins" / folder / "pyproject.toml").read_text())[
            "project"
        ]
        assert project["version"] == __version__
        assert f"plugdnn~={__version__}" in project["dependencies"]
    heading = "Unreleased" if "dev" in __version__ else __version__
    assert f"\n## {heading}\n" in (ROOT / "CHANGELOG.md").read_text()
