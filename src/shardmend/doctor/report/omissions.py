"""The record of what a report leaves out of the user's scripts, configs and code."""

import re
from dataclasses import dataclass, field

from shardmend.doctor.report.harmless import is_constant, is_harmless
from shardmend.doctor.report.secrets import CLASS_NAME

OMITTED = "<omitted>"

_LIKE_A_PASSWORD = re.compile(r"(?=.*[A-Za-z])(?:[A-Za-z]*\d[A-Za-z\d]*|.*[!#%&*@^].*|(?=.*\d)(?=.*[a-z][A-Z]).*)")
_WORD = re.compile(r"""\w[^\s'"=:,;/(){}\[\]]{6,200}\w""")
_FOLDER = re.compile(r"(?<![^\s/])[\w.-]{8,200}(?=/)")


@dataclass
class Omissions:
    """Decides on each value, and remembers the decision."""

    shown_values: set[str] = field(default_factory=set)
    omitted_values: set[str] = field(default_factory=set)
    omitted_commands: int = 0

    def setting(self, name: str, value: str) -> str:
        """Return the value if it is harmless under this name, and otherwise the mark of an omission."""
        if not is_harmless(name, value):
            return self.omit(value)
        self.shown_values.add(value)
        return value

    def omit(self, value: str) -> str:
        """Record that a value is left out, and return the mark that stands for it."""
        self.omitted_values.add(value)
        return OMITTED

    @property
    def counts(self) -> dict[str, int]:
        return {"commands": self.omitted_commands, "values": len(self.omitted_values)}

    def possible_passwords(self, user_texts: list[str], report_texts: list[str]) -> list[str]:
        """List the words of the omitted values and the user's texts that are spelled like passwords.

        An error message may repeat one with nothing around it to say what it is. Ordinary words and the folders
        of the report's paths are not listed, because replacing them everywhere would ruin the traceback.
        """
        shown = {word for value in self.shown_values for word in _WORD.findall(value)}
        shown |= {folder for text in report_texts for folder in _FOLDER.findall(text)}
        words = {word for text in [*self.omitted_values, *user_texts] for word in _WORD.findall(text)} - shown
        return sorted(
            word
            for word in words
            if _LIKE_A_PASSWORD.fullmatch(word) and not is_constant(word) and not CLASS_NAME.fullmatch(word)
        )
