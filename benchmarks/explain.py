"""Count how often `explain` puts a right cause first, or among the first three: `python benchmarks/explain.py [FILE]`.

FILE has the columns of tests/explain/phrasings.tsv, which is the default. The search was tuned on that file, so only
another one measures its accuracy. A row with no right causes is unrelated to training, and should get no answer.
"""

import csv
import sys
from collections import Counter
from pathlib import Path

from shardmend.explain.answer import explain

path = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent / "tests/explain/phrasings.tsv"
counts = Counter()
with path.open(encoding="utf-8") as file:
    for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
        expected = set(row["right_causes"].split())
        answered = [cause.rule.id for cause in explain(row["words"]).causes]
        if expected:
            is_right = not expected.isdisjoint(answered[:1])
            counts["symptoms"] += 1
            counts["right first"] += is_right
            counts["right among three"] += not expected.isdisjoint(answered[:3])
            counts["no match"] += not answered
        else:
            is_right = not answered
            counts["unrelated"] += 1
            counts["false matches"] += not is_right
        if not is_right:
            print(f"  {row['words']!r}: {answered[:3]}")
print(dict(counts))
