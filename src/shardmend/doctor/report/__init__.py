"""A story as one file that can be shared.

    Story -> excerpts of what the user wrote -> dossier (all the text, redacted) -> markdown | page, with its pictures

Scripts, configs and code contribute only what `harmless` allows. The redactor's patterns then go over all the text.
The two forms see only the dossier, so nothing reaches a file without passing the redactor.
"""
