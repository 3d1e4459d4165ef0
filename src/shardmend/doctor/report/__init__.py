"""Turns a diagnosis into one file that is safe to share.

1. The `*_excerpts` modules reduce the user's scripts, configs and code to what the `allowlist` permits.
2. `sections` and `figures` assemble the report's texts and numbers.
3. `content` passes every text through `redaction`, which replaces what `secrets` and `identities` find.
4. `markdown` and `page` render that content and see nothing else, so no text reaches a file unredacted.
"""
