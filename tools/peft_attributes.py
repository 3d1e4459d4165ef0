"""Write the table of the attributes in which PEFT's methods keep their tensors: `python tools/peft_attributes.py`.

It reads them from the source of the installed PEFT. A test fails when the table is stale.
"""

import json
import re
from pathlib import Path

import peft
from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING, PEFT_TYPE_TO_TUNER_MAPPING

TABLE = Path(__file__).parents[1] / "src/shardmend/frameworks/peft_attributes.json"
CONTAINER = re.compile(r"\.(\w+)(?::[^=\n]+)? = \(?\s*(?:torch\.)?(?:nn\.)?(Module|Parameter|Buffer)Dict\(")


def render():
    """Return the table as JSON. For each method, it says which attributes hold tensors and which hold modules."""
    rows = []
    for method, tuner in sorted(PEFT_TYPE_TO_TUNER_MAPPING.items()):
        # Attributes without the method's own first word, such as `ranknum`, could be those of any model.
        word = PEFT_TYPE_TO_PREFIX_MAPPING[method].partition("_")[0]
        folder = Path(peft.__file__).parent / "tuners" / tuner.__module__.split(".")[2]
        found = {"tensors": set(), "modules": set()}
        for path in folder.glob("*.py"):
            for attribute, kind in CONTAINER.findall(path.read_text("utf-8")):
                if attribute.startswith(f"{word}_") and not attribute.endswith("_dropout"):
                    found["modules" if kind == "Module" else "tensors"].add(attribute)
        rows.append(f" {json.dumps(method.value)}: {json.dumps(found, default=sorted)}")
    return "{\n" + ",\n".join(rows) + "\n}\n"


if __name__ == "__main__":
    TABLE.write_text(render(), "utf-8")
