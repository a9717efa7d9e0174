"""A value with `${NAME}` and `${file:PATH}` in it, and after a NUL what each of them stands for.

It is refused in words that hold none of that, or expands as a plain reading from left to right
does: once, so that what a variable or a file holds stays text. No file is read.
"""

import re

from retry_proxy.config.document import expand

SECRET = "hunter2"
SEEDS = [
    b"Bearer ${file:/run/a b}${A}\0${B}",
    b"$${A} $$ ${UNSET:-a:-b} ${file:UNSET:-}$\0}",
    b"${file:-a}${UNSET}",
    b"${A:-${B}}",
]
WORDS = [b"${", b"$${", b"}", b":-", b"file:", b"UNSET", b"\0"]


def check(data):
    text, _, value = data.decode(errors="replace").partition("\0")

    def variables(name):
        return None if "UNSET" in name else SECRET + value

    try:
        expanded = expand(text, variables)
    except ValueError as error:
        expanded, message = None, str(error)
    assert expanded == _plainly(text, variables)
    assert expanded is not None or SECRET not in message or SECRET in text


def _plainly(text, variables):
    """None if it must be refused."""
    done = ""
    while "${" in text:
        before, _, text = text.partition("${")
        if before.endswith("$"):
            done += before + "{"
            continue
        inside, closed, text = text.partition("}")
        name, has_default, default = inside.partition(":-")
        if not closed or "{" in inside or not re.fullmatch(r"(?a)file:[^:]+|(?!\d)\w+", name):
            return None
        if (value := variables(name)) is None and not has_default:
            return None
        done += before + (value or default)
    return done + text
