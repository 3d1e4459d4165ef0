"""Write the table of the modules that each Transformers family keeps in fp32: `python tools/fp32_modules.py`.

It reads the lists from the installed Transformers. A test fails when the table is stale.
"""

import importlib
import json
from collections import defaultdict
from pathlib import Path

import transformers

TABLE = Path(__file__).parents[1] / "src/shardmend/models/fp32_modules.json"
ATTRIBUTES = {"always": "_keep_in_fp32_modules_strict", "under_fp16": "_keep_in_fp32_modules"}


def model_classes():
    """Yield the model classes of every source file that has such a list."""
    root = Path(transformers.__file__).parent
    for path in sorted(root.glob("models/*/modeling_*.py")):
        if "_keep_in_fp32_modules" not in path.read_text("utf-8"):
            continue
        module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
        for value in vars(module).values():
            is_model = isinstance(value, type) and issubclass(value, transformers.PreTrainedModel)
            if is_model and value.config_class is not None:
                yield value


def render():
    """Return the table as JSON, with one line for each family."""
    families = defaultdict(lambda: defaultdict(set))
    for model_class in model_classes():
        for key, attribute in ATTRIBUTES.items():
            for pattern in getattr(model_class, attribute) or ():
                families[model_class.config_class.model_type][key].add(pattern)
    rows = [
        f" {json.dumps(model_type)}: {json.dumps(lists, sort_keys=True, default=sorted)}"
        for model_type, lists in sorted(families.items())
    ]
    return "{\n" + ",\n".join(rows) + "\n}\n"


if __name__ == "__main__":
    TABLE.write_text(render(), "utf-8")
