"""The rules that are defined beside their checks must be found without importing anything slow."""

import subprocess
import sys

CODE = """
import sys
from shardmend.findings.catalogue import all_rules
print(*all_rules(), *sys.modules)
"""


def test_all_rules_finds_the_preflight_rules_without_slow_imports():
    names = set(subprocess.run([sys.executable, "-c", CODE], capture_output=True, text=True, check=True).stdout.split())
    assert {"yaml-syntax", "fsdp-no-wrap", "launch-gpu-count", "env-shm-small", "env-rank-missing"} <= names
    assert names & {"numpy", "psutil", "yaml", "importlib.metadata"} == set()
