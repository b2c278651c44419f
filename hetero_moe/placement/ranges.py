"""Lists of CPUs and nodes, as Linux writes them."""


def parse_ranges(text: str) -> list[int]:
    """The kernel's form, such as 0-3,8."""
    spans = (span.partition("-") for span in text.split(",") if span.strip())
    return [number for first, _, last in spans for number in range(int(first), int(last or first) + 1)]
