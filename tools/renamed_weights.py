"""Write the table of the families whose weights Transformers renames: `python tools/renamed_weights.py`.

It reads the conversion mapping of the installed Transformers. A test fails when the table is stale.
"""

import importlib
import json
import re
from pathlib import Path

import transformers
from transformers import conversion_mapping

TABLE = Path(__file__).parents[1] / "src/shardmend/models/renamed_weights.json"


def model_types_of(class_names):
    """Yield each name with its model type. Some classes are not exported, so the source files are searched."""
    root = Path(transformers.__file__).parent
    for path in sorted(root.glob("models/*/modeling_*.py")):
        for name in class_names.intersection(re.findall(r"^class (\w+)", path.read_text("utf-8"), re.MULTILINE)):
            module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            config_class = getattr(getattr(module, name), "config_class", None)
            if config_class is not None and config_class.model_type:
                yield name, config_class.model_type


def render():
    """Return the table as JSON."""
    mapping = conversion_mapping._build_checkpoint_conversion_mapping()
    for_every_family = mapping.pop("legacy")
    keys = {key for key, conversions in mapping.items() if conversions}
    model_type_by_class = dict(model_types_of(keys))  # a key is the name of a class, or a model type
    table = {
        "model_types": sorted({model_type_by_class.get(key, key) for key in keys}),
        "legacy_patterns": [pattern for renaming in for_every_family for pattern in renaming.source_patterns],
    }
    return json.dumps(table, indent=1) + "\n"


if __name__ == "__main__":
    TABLE.write_text(render(), "utf-8")
