"""Text from a store, a file or an argument, made harmless for a terminal."""

import re

#: All but the newline; the marks that reorder text; and the bytes of a file's name that would come out as such codes.
_CONTROL_CODES = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\udc80-\udc9f]")


def escape_control_codes(text: str) -> str:
    return _CONTROL_CODES.sub(lambda code: code[0].encode("unicode_escape").decode(), text)
