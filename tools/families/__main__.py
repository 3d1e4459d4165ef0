"""Write the table of model families from the installed Transformers: `python -m tools.families`.

It runs the constructors of each config and model class symbolically, which gives the tensors as formulas of the
config. Then it builds every class on the meta device, with other sizes and options, and leaves out each class whose
formula disagrees with any build. Results are cached by folder, so an interrupted run continues where it stopped.
"""

import argparse
import contextlib
import hashlib
import json
import logging
import os
import pickle
import sys
import warnings
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import transformers

from shardmend.models.families import TABLE
from shardmend.models.fp32_modules import matching_names
from tools.families import builds, derivation, validation


def cached(path, compute, *arguments):
    """Return a function's result from a file, which is written first if it does not exist."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".partial").write_bytes(pickle.dumps(compute(*arguments)))
        path.with_suffix(".partial").rename(path)
    return pickle.loads(path.read_bytes())


def cache_folder(root, *modules):
    """Return the folder for results that depend on these modules of the tool, and on the release of Transformers."""
    sources = b"".join(Path(__file__).with_name(f"{name}.py").read_bytes() for name in modules)
    return root / f"{transformers.__version__}-{modules[0]}-{hashlib.sha256(sources).hexdigest()[:8]}"


def derive_folder(folder):
    """Return the line and the fp32 patterns of each family in a folder."""
    return {
        model_type: (
            derivation.derive_family(config_class, derivation.model_classes(folder, config_class)),
            derivation.fp32_patterns(folder, config_class),
        )
        for model_type, config_class in derivation.config_classes(folder).items()
    }


def build_folder(folder):
    """Return the real builds of each family in a folder."""
    return {
        model_type: builds.build_samples(config_class, derivation.model_classes(folder, config_class))
        for model_type, config_class in derivation.config_classes(folder).items()
    }


def fp32_in_folder(folder, samples):
    """Return for each family in a folder the tensors that its first class makes in fp32 by itself."""
    patterns = {}
    for model_type, config_class in derivation.config_classes(folder).items():
        for name, config, _ in samples[model_type][:1]:
            with contextlib.suppress(Exception):  # A few constructors work in fp32 only.
                patterns[model_type] = builds.built_in_fp32(getattr(transformers, name), config_class, config)
    return {model_type: each for model_type, each in patterns.items() if each}


def main():
    """Write the table, and print the classes that it leaves out."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="*", help="only test these folders of transformers.models, and write nothing")
    parser.add_argument("--cache", type=Path, default=Path("build/families"))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    sys.setrecursionlimit(20_000)

    formulas = cache_folder(arguments.cache, "derivation", "interpreter", "tracer", "values")
    real_builds = cache_folder(arguments.cache, "builds")
    families, fp32, samples = {}, {}, {}
    for folder in arguments.folders or derivation.model_folders():
        for model_type, (family, patterns) in cached(formulas / folder, derive_folder, folder).items():
            families[model_type], fp32[model_type] = family, patterns
        samples |= cached(real_builds / folder, build_folder, folder)
        for model_type, patterns in cached(real_builds / f"{folder}-fp32", fp32_in_folder, folder, samples).items():
            declared = matching_names(fp32[model_type].get("fp32_always", ()), patterns)
            # A name that starts with a position in a `Sequential` would match any other one.
            if others := [pattern for pattern in patterns if pattern not in declared and not pattern[0].isdigit()]:
                fp32[model_type]["fp32_built"] = others

    results = {model_type: validation.validate_family(each, families.get) for model_type, each in samples.items()}
    matched_builds = 0
    for model_type, (reasons, matched) in results.items():
        family = families[model_type]
        family["classes"] = {name: each for name, each in family["classes"].items() if name in matched.keys() - reasons}
        matched_builds += sum(matched[name] for name in family["classes"])
        for name, reason in reasons.items():
            print(f"{model_type}: {name} is left out: {reason}")
    print(
        f"{sum(bool(family['classes']) for family in families.values())} of {sum(map(bool, samples.values()))} families"
        f" and {sum(len(family['classes']) for family in families.values())} of"
        f" {sum(len({name for name, _, _ in each}) for each in samples.values())} classes that could be built are in"
        f" the table. They match {matched_builds} builds."
    )
    if not arguments.folders:
        header = {
            "schema": 1,
            "transformers": transformers.__version__,
            "common_keys": derivation.COMMON_KEYS,
            "fp32": {model_type: patterns for model_type, patterns in sorted(fp32.items()) if patterns},
        }
        lines = [header, *(family for _, family in sorted(families.items()))]
        TABLE.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines), "utf-8")


if __name__ == "__main__":
    main()
