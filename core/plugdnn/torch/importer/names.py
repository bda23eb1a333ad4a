"""Names for nodes: the model's own paths to its modules and tensors."""

from __future__ import annotations

import re
from typing import Any

from torch import fx

from plugdnn.torch.internals import keystr, tree_leaves_with_path


def own_name(path: object) -> str:
    """The captured graph holds the model as its attribute `model`."""
    return str(path).removeprefix("model.")


def module_path(node: fx.Node) -> str:
    """The innermost module that makes the call or, within that, the one that owns its weights.

    A call in the model's own `forward` goes by its operator's name.
    """
    path: str = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1][0]
    weight = next((each for each in node.all_input_nodes[1:2] if each.op == "get_attr"), None)
    owner = str(weight.target).rpartition(".")[0] if weight else ""
    path = owner if owner.startswith(f"{path}.") else path
    return own_name(path) if path.startswith("model.") else node.name


def constant_name(node: fx.Node) -> str:
    """That of the parameter or buffer that it comes from."""
    while node.op != "get_attr" and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return own_name(node.target) if node.op == "get_attr" else ""


def output_names(returned: Any) -> list[str]:
    """A dict's keys or a dataclass's fields, as in "logits" and "states.0", or else "output"."""
    names: list[str] = []
    for path, _ in tree_leaves_with_path(returned):
        name = ".".join(re.findall(r"[^][.'\"]+", keystr(path)))
        name = f"output.{name}".rstrip(".") if not name or name[0].isdigit() else name
        while name in names:
            name += "_"
        names.append(name)
    return names
