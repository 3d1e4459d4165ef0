"""The checkpoint formats. Each is one module or folder, with one entry in `registry.FORMATS`.

A reader only says where each tensor's bytes lie, and reads no bulk data. `part` defines what it has to provide.
"""
