"""Explains a finding's id, a pasted error or a symptom described in plain words. Start at `answer.explain`."""
