"""Finding plugins through entry points, and going on without those that are broken."""

import json
import os
import textwrap
from types import SimpleNamespace

import pytest

import plugdnn as dnn
from core.toys import Toy, python
from plugdnn.backend import hookimpl
from plugdnn.builtin.cpu import Cpu
from plugdnn.extension.registry import registry

HEAD = "import plugdnn as dnn\nfrom plugdnn.backend import *\n"
OFFER = """
@hookimpl
def plugdnn_algos():
    algorithm = Reference("conv")
    algorithm.name = {!r}
    return [algorithm]
"""
LAYOUT = '@hookimpl\ndef plugdnn_layouts():\n    return {"HALF": "NHWC"}\n'
BROKEN = {
    "raises": ("1 / 0", "ZeroDivisionError"),
    "exits": ("raise SystemExit('no licence')", "no licence"),
    "lacks_a_library": ("import no_such_library", "no_such_library"),
    "too_new": ("BACKEND_VERSION = 99", "version 99 of plugdnn.backend"),
    "unmarked": ("def plugdnn_algos(): return []", "implements no hook"),
    "misspelt": ("@hookimpl\ndef plugdnn_algorithms(): return []", "plugdnn_algorithms"),
    "hook_raises": (
        LAYOUT + "@hookimpl\ndef plugdnn_algos(): raise OSError('no driver')",
        "no driver",
    ),
    "gives_a_class": ("@hookimpl\ndef plugdnn_algos(): return [Reference]", "must give instances"),
    "bad_name": (OFFER.format("fast_conv"), "<plugin>.<operator>.<technique>"),
    "twin": (OFFER.format("reference.conv.numpy"), "duplicate name reference.conv.numpy"),
}


def with_plugins(folder, plugins):
    """An environment in which these modules are installed as plugins."""
    for name, source in plugins.items():
        (folder / f"plugin_{name}.py").write_text(HEAD + textwrap.dedent(source))
        (metadata := folder / f"plugin_{name}-1.2.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Name: plugin_{name}\nVersion: 1.2\n")
        (metadata / "entry_points.txt").write_text(f"[plugdnn]\n{name} = plugin_{name}\n")
    paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def test_broken_plugins_are_reported_and_the_rest_go_on(tmp_path):
    sources = {name: source for name, (source, _) in BROKEN.items()}
    environment = with_plugins(tmp_path, sources | {"works": OFFER.format("works.conv.slowly")})
    script = """
        import json, numpy as np, plugdnn as dnn
        x = np.ones((1, 1, 2, 2), "f")
        assert dnn.conv(x, x) == dnn.conv(x, x, algo="works.*") == 4
        assert dnn.Tensor(x, "NHWC").layout != "HALF"  # nothing of a plugin that failed halfway
        try:
            dnn.conv(x, x, algo="raises.*")
        except dnn.NoAlgorithmError as error:
            assert "Plugin raises failed: ZeroDivisionError" in str(error)
            print(json.dumps({p.name: [p.version, p.error] for p in dnn.plugins()}))
    """
    found = json.loads(python(script, env=environment))
    assert found["works"] == ["1.2", None]
    for name, (_, cause) in BROKEN.items():
        assert cause in found[name][1]


@pytest.mark.parametrize("first", ["pass", "import plugin_eager"])
def test_a_plugin_may_use_the_core_while_it_is_imported(first, tmp_path):
    source = 'PACKED = as_layout("NCHW4")\n' + OFFER.format("eager.conv.slowly")
    script = f"{first}; import plugdnn; print([a.name for a in plugdnn.algos()])"
    assert "eager.conv.slowly" in python(script, env=with_plugins(tmp_path, {"eager": source}))


def test_a_plugin_brings_a_device(install, normal):
    class Abacus(Cpu):
        kind = "abacus"

    devices = SimpleNamespace(plugdnn_devices=hookimpl(lambda: [Abacus]))
    registry().load("abacus", "1", lambda: devices)
    x, w = (dnn.Spec((1, 2, 3), "float32", device="abacus") for _ in range(2))
    with pytest.raises(dnn.NoAlgorithmError, match="runs on cpu; the data is on abacus"):
        dnn.conv.plan(x, w)
    install(Toy(device="abacus"))
    plan = dnn.conv.plan(x, w)
    assert (plan.algo, plan.output.device) == ("toy.conv.plain", "abacus")
    with pytest.raises(dnn.DeviceError, match="x is on cpu, but the plan is on abacus"):
        plan(normal(1, 2, 3), w=normal(1, 2, 3))


def test_a_library_that_fails_to_load_makes_an_algorithm_unavailable(install, normal):
    def load():
        raise OSError("libfast.so is missing")

    install(Toy(unavailable=load))
    assert "libfast.so is missing" in dnn.algos()[-1].unavailable
    assert dnn.conv.plan(normal(1, 1, 3), normal(1, 1, 3)).algo == "reference.conv.numpy"


def test_a_fork_while_another_thread_loads_the_plugins(tmp_path):
    slow = "import sys, time\nsys.loading.set()\ntime.sleep(0.3)\n" + LAYOUT
    script = """
        import os, signal, sys, threading, plugdnn as dnn
        sys.loading = threading.Event()
        threading.Thread(target=dnn.plugins).start()
        sys.loading.wait()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit("slow" not in [plugin.name for plugin in dnn.plugins()])
        print(os.waitpid(child, 0)[1])
    """
    assert python(script, env=with_plugins(tmp_path, {"slow": slow})) == "0"
