"""Write the list of the files that Transformers' tokenizers declare: `python tools/tokenizer_files.py`.

It reads them from the source of the installed Transformers, because some tokenizers cannot be imported without further
packages. A test fails when the list is stale.
"""

import ast
import json
from pathlib import Path

import transformers

TABLE = Path(__file__).parents[1] / "src/shardmend/frameworks/tokenizer_files.json"


def declared_files(path):
    """Yield the file names in a module's `vocab_files_names`, and in constants such as `TOKENIZER_CONFIG_FILE`."""
    statements = ast.parse(path.read_text("utf-8")).body
    statements += [inner for outer in statements if isinstance(outer, ast.ClassDef) for inner in outer.body]
    for statement in statements:
        if not isinstance(statement, ast.Assign):
            continue
        target, values = ast.unparse(statement.targets[0]), []
        if target.lower() == "vocab_files_names" and isinstance(statement.value, ast.Dict):
            values = statement.value.values
        elif target.endswith(("_FILE", "_NAME")):
            values = [statement.value]
        yield from (value.value for value in values if isinstance(value, ast.Constant) and "." in str(value.value))


def render():
    """Return the list as JSON."""
    root = Path(transformers.__file__).parent
    paths = [*root.glob("tokenization_*.py"), *root.glob("models/*/tokenization_*.py")]
    return json.dumps(sorted({name for path in paths for name in declared_files(path)}), indent=1) + "\n"


if __name__ == "__main__":
    TABLE.write_text(render(), "utf-8")
