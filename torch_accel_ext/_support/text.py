"""Keeps text from devices, tools and other processes harmless."""


def clean(text: str | bytes) -> str:
    """Trimmed text that can be encoded, whatever the source held."""
    raw = text if isinstance(text, bytes) else text.encode(errors="surrogatepass")
    return raw.decode(errors="replace").strip()


def printable(text: object) -> str:
    """The text on one line, with whatever a terminal would act on written as an escape."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def shorten(text: object, width: int) -> str:
    """Printable text of at most `width` characters."""
    shown = printable(str(text)[: width + 1])
    return shown if len(shown) <= width else shown[: width - 3] + "..."
