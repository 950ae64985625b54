"""Users' text, made safe to stand in generated code or on a terminal."""


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def comment(text: str) -> str:
    """Users' text as one line of comment, which no line break or encoding declaration in it can escape."""
    return "# " + printable(text).replace("coding:", "coding :").replace("coding=", "coding =") + "\n"
