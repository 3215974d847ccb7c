"""Figures as text: Markdown tables that also read well in a terminal."""

import statistics

median = statistics.median


def table(header, rows):
    rows = [[str(cell) for cell in row] for row in (header, *rows)]
    if len(rows) == 1:
        return "Not measured."
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def rows_of(text):
    """Of the table that the text starts with."""
    lines = text.partition("\n\n")[0].splitlines()[2:]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def quartiles(samples):
    if len(samples) == 1:
        return samples * 3
    return statistics.quantiles(samples, n=4, method="inclusive")


def duration(seconds):
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f} ms"


def timing(samples, baseline=None):
    """The median, ± half the distance between the quartiles, and any ratio to a baseline's."""
    low, middle, high = quartiles(samples)
    text = duration(middle) + f" ±{(high - low) / 2 / middle:.0%}" * (len(samples) > 1)
    return f"{text}, **{times(ratio(samples, baseline))}**" if baseline else text


def ratio(samples, baseline):
    return median(samples) / median(baseline)


def times(factor, digits=2):
    return f"{factor:.{digits}f} \N{MULTIPLICATION SIGN}"
