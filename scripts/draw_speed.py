"""Draws docs/speed.svg from the first table of docs/performance.md that has our times beside vLLM's."""

import re
from collections.abc import Iterator
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
LEFT, TOP, LONGEST_BAR, ROW = 250, 34, 400, 22  # pixels
AHEAD, BEHIND = "#2a6fb0", "#c0504d"


def read_table(page: str) -> tuple[str, dict[str, float]]:
    """vLLM's name and version, and its time over ours for each row that has both."""
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        header, _, *rows = ([cell.strip(" `*") for cell in line.split("|")[1:-1]] for line in table.splitlines())
        peer = next((name for name in header if name.startswith("vLLM")), None)
        if peer and "ours, s" in header:
            return peer.removesuffix(", s"), dict(_ratios([dict(zip(header, row, strict=True)) for row in rows], peer))
    raise SystemExit('No table has a column "ours, s" and one for vLLM.')


def _ratios(rows: list[dict[str, str]], peer: str) -> Iterator[tuple[str, float]]:
    shape = ""
    for row in rows:
        shape = row["shape"] or shape
        if row[peer] not in ("", "-"):
            yield f"{shape} {row['workload']}", float(row[peer].split()[0]) / float(row["ours, s"])


def draw(peer: str, ratios: dict[str, float]) -> str:
    unit = LONGEST_BAR / max(1, *ratios.values())
    bottom, level = TOP + ROW * len(ratios), LEFT + round(unit)
    size = f'width="{LEFT + LONGEST_BAR + 50}" height="{bottom + 26}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="white"/>',
        f'<text x="10" y="20" font-weight="bold">Times as fast as {peer}, on one H100</text>',
    ]
    for index, (name, ratio) in enumerate(ratios.items()):
        top, width = TOP + ROW * index, round(ratio * unit)
        lines += [
            f'<text x="10" y="{top + 13}">{name}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{width}" height="16" fill="{AHEAD if ratio >= 1 else BEHIND}"/>',
            f'<text x="{max(LEFT + width, level) + 6}" y="{top + 13}">{ratio:.2f}</text>',
        ]
    lines += [
        f'<line x1="{level}" x2="{level}" y1="{TOP - 4}" y2="{bottom + 2}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{level}" y="{bottom + 18}" text-anchor="middle">vLLM</text>',
        "</svg>\n",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw(*read_table((DOCS / "performance.md").read_text())))
