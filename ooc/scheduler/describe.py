"""Show a plan as text, and as a table with a picture of the tiling for notebooks."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from ooc import graph
from ooc.scheduler.stage import Stage
from ooc.units import format_bytes

_HEADINGS = ("stage", "work", "loops", "task", "tile", "tasks", "read", "written", "inputs")
_MOST_ROWS, _MOST_NAMES, _MOST_LINES, _PICTURE_SIDE = 40, 3, 32, 96


def _shape(lengths: Iterable[int]) -> str:
    return " x ".join(map(str, lengths)) or "-"


def _some(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:_MOST_NAMES] + ["..."] * (len(distinct) > _MOST_NAMES))


def _row(number: int, stage: Stage) -> tuple[str, ...]:
    program, tiling = stage.program, stage.tiling
    calls = [call for phase in program.phases for call in (*phase.stateful, *phase.calls)]
    work = _some(call.kernel.name for call in calls if not call.kernel.fuses)
    work = (work or ("elementwise" if calls else "copy")) + (", one triangle" if program.mirror else "")
    work += ", after dealing rows to buckets" if stage.dealt_bytes else ""
    labels = [*tiling.order, *(x for x in range(len(program.sizes)) if x not in tiling.order)]
    task = [
        min(tiling.panel[x] * tiling.tile[x], program.sizes[x]) if x in program.parallel else program.sizes[x]
        for x in labels
    ]
    return (
        str(number),
        work,
        _shape(program.sizes[x] for x in labels),
        _shape(task) + (f" in {tiling.parts} parts" if tiling.parts > 1 else ""),
        _shape(tiling.tile[x] for x in labels),
        str(tiling.tasks),
        format_bytes(stage.bytes_read),
        format_bytes(stage.bytes_written),
        _some(reader.name for reader in graph.readers(stage.inputs) if reader.layout.stored),
    )


def _caption(summary: str, stages: Sequence[Stage]) -> str:
    return summary + (f" (the first {_MOST_ROWS} stages follow)" if len(stages) > _MOST_ROWS else "")


def as_text(summary: str, stages: Sequence[Stage]) -> str:
    rows = [_HEADINGS, *(_row(i, stage) for i, stage in enumerate(stages[:_MOST_ROWS], 1))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        [_caption(summary, stages), *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    )


def as_html(summary: str, stages: Sequence[Stage]) -> str:
    rows = "".join(
        f"<tr><td>{'</td><td>'.join([*map(html.escape, _row(i, stage)), _picture(stage)])}</td></tr>"
        for i, stage in enumerate(stages[:_MOST_ROWS], 1)
    )
    headings = "".join(f"<th>{heading}</th>" for heading in (*_HEADINGS, "tiling"))
    return (
        f"<table><caption>{html.escape(_caption(summary, stages))}</caption><tr>{headings}</tr>{rows}</table>"
    )


def _picture(stage: Stage) -> str:
    """The two outermost loops: thin lines between tiles, and the first panel shaded."""
    side, tiling = _PICTURE_SIDE, stage.tiling
    shaded, lines = [float(side)] * 2, []
    for direction, label in enumerate(tiling.order[:2]):
        count = stage.counts[label]
        shaded[direction] = side * tiling.panel[label] / count
        for i in range(1, count, -(-count // _MOST_LINES)):
            at = f"{side * i / count:.1f}"
            lines.append(f"M{at} 0v{side}" if direction else f"M0 {at}h{side}")
    return (
        f'<svg width="{side}" height="{side}">'
        f'<rect width="{shaded[1]:.1f}" height="{shaded[0]:.1f}" fill="#9ecae1"/>'
        f'<path d="M0 0h{side}v{side}H0z{"".join(lines)}" fill="none" stroke="#777"/></svg>'
    )
