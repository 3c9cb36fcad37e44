"""The ratios as bars on a log scale, in SVG."""

import math
from html import escape

from .report import Row, times

_WIDTH, _LEFT, _RIGHT, _TOP, _STEP, _GAP = 900, 440, 850, 84, 18, 10
# An image cannot know the colour of the page that shows it, so it brings its own background.
_STYLE = """
svg { --page: #fff; --ink: #1f2328; --grid: #d8dee4; --win: #2a78c8; --loss: #d9730d }
@media (prefers-color-scheme: dark) {
  svg { --page: #0d1117; --ink: #e6edf3; --grid: #30363d; --win: #539bf5; --loss: #f0883e }
}
text { font: 12px system-ui, sans-serif; fill: var(--ink) }
.title { font-size: 15px; font-weight: 600 }
.figure { paint-order: stroke; stroke: var(--page); stroke-width: 3px }
.page { fill: var(--page) } .win { fill: var(--win) } .loss { fill: var(--loss) }
.grid { stroke: var(--grid) } .level { stroke: var(--ink) } .goal { stroke: var(--ink); stroke-width: 2 }
"""
_TITLE = "How many times as fast as the best peer cacheguard is"


def svg(rows: list[Row]) -> str:
    rows = [row for row in rows if row.ratio]
    ends = [0.5, 2, *(row.ratio for row in rows), *(row.goal.ratio for row in rows if row.goal.ratio)]
    low, high = math.log(min(ends)), math.log(max(ends))

    def x(ratio: float) -> float:
        return round(_LEFT + (math.log(ratio) - low) / (high - low) * (_RIGHT - _LEFT), 1)

    bars, y, group = [], _TOP, None
    for row in rows:
        y += _GAP if group not in (None, row.name.split()[0]) else 0
        group, wins = row.name.split()[0], row.ratio >= 1
        left, right = sorted((x(1), x(row.ratio)))
        # A loss has its figure on the empty side of the axis, where it cannot run into the row's name.
        figure_at = max(right, x(row.goal.ratio or 1)) + 5
        bars += [
            f'<text x="{_LEFT - 12}" y="{y + 10}" text-anchor="end">{escape(row.name)}</text>',
            f'<rect class="{"win" if wins else "loss"}" x="{left}" y="{y}" width="{right - left:.1f}" height="12"/>',
            f'<text class="figure" x="{figure_at:.1f}" y="{y + 10}">{times(row.ratio)}</text>',
        ]
        if row.goal.ratio:
            bars.append(f'<path class="goal" d="M{x(row.goal.ratio)} {y - 2}v16"/>')
        y += _STEP

    grid = []
    for tick in (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000):
        if min(ends) <= tick <= max(ends):
            grid.append(f'<path class="{"level" if tick == 1 else "grid"}" d="M{x(tick)} {_TOP - 6}V{y}"/>')
            grid += [
                f'<text x="{x(tick)}" y="{at}" text-anchor="middle">{tick:g}x</text>' for at in (_TOP - 12, y + 16)
            ]
    height = y + 30
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}">',
        f"<title>{_TITLE}</title><style>{_STYLE}</style>",
        '<rect class="page" width="100%" height="100%" rx="6"/>',
        f'<text class="title" x="16" y="26">{_TITLE}</text>',
        '<text x="16" y="46">Log scale. Bars to the left of 1x are losses. An upright mark is a goal.</text>',
    ]
    return "\n".join([*head, *grid, *bars, "</svg>\n"])
