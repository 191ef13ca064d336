"""`canter export`. It needs no JAX."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from canter.cli.flags import POSITIONAL, parse
from canter.errors import UsageError, import_extra
from canter.store.policies import load_policy


@dataclass(frozen=True, kw_only=True)
class Command:
    """Write a stored policy as an ONNX file, which runs without canter."""

    run: str = field(metadata=POSITIONAL)
    """A run's folder, which means its best policy, or a checkpoint file."""
    file: str = field(metadata=POSITIONAL)
    """The .onnx file to write."""
    policy: str | None = None
    """Which policy, if the run has several."""
    latest: bool = False
    """From a folder, take the last weights and not the best."""
    json: bool = False
    """Print the result as one JSON object, and all else to standard error."""


def run(argv: list[str]) -> tuple[int, dict[str, Any]]:
    command = parse(Command, argv, "export")
    if Path(command.file).suffix.lower() != ".onnx":
        raise UsageError(f"canter export writes a file that ends in .onnx, not {command.file}.")
    policy = load_policy(command.run, command.policy, latest=command.latest)
    file = policy.to_onnx(command.file)
    onnx = import_extra("onnx", "Export to ONNX")
    graph, result = onnx.load(file).graph, dict[str, Any](file=str(file))
    if policy.constraints:
        result["constraints"] = {text: outcome._asdict() for text, outcome in policy.constraints.items()}
    print(f"Wrote {file}")
    for title, values in (("inputs", graph.input), ("outputs", graph.output)):
        forms = {}
        for value in values:
            tensor = value.type.tensor_type
            sides = ", ".join(side.dim_param or str(side.dim_value) for side in tensor.shape.dim)
            forms[value.name] = f"{onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)} [{sides}]"
            print(f"  {title[:-1]:7}{value.name}: {forms[value.name]}")
        result |= {title: forms}
    return 0, result
