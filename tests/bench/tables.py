"""Tables that can go into the docs as they are."""


def line(cells):
    return f"| {' | '.join(map(str, cells))} |"


def markdown(header, rows=()):
    return "\n".join([line(header), "|" + "---|" * len(header), *map(line, rows)])


def show(header, rows):
    """Prints each row as soon as it is made."""
    print(f"\n{markdown(header)}", flush=True)
    for row in rows:
        print(line(row), flush=True)
