"""The functions in a 64-bit shared library."""

import struct
from pathlib import Path

_SECTION, _SYMBOL = struct.Struct("<4xI16xQQI20x"), struct.Struct("<IBxHQ8x")
_FUNCTION = 2
ALL, EXPORTED = 2, 11


def functions(path, table, prefixes):
    """The offsets from the library's base, by name, of those in the table whose names have one of the prefixes."""
    image, prefixes = Path(path).read_bytes(), tuple(prefix.encode() for prefix in prefixes)
    start, count = struct.unpack_from("<40xQ12xH", image)
    sections = list(_SECTION.iter_unpack(image[start : start + count * _SECTION.size]))
    found = {}
    for _, offset, size, names in (section for section in sections if section[0] == table):
        for name, kind, section, address in _SYMBOL.iter_unpack(image[offset : offset + size]):
            at = sections[names][1] + name
            if section and kind & 0xF == _FUNCTION and image.startswith(prefixes, at):
                found[image[at : image.index(0, at)].decode()] = address
    return found
