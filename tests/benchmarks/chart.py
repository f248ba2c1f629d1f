"""A bar chart as SVG, readable on light and dark pages."""

from html import escape

WIDTH, LABELS, ROW = 720, 250, 30


def bars(title, values, ours):
    scale = (WIDTH - LABELS - 60) / max(values.values())
    height = ROW * (len(values) + 1) + 16
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" role="img" '
        'font-family="system-ui, sans-serif" font-size="14" fill="#1f2933">',
        f"<title>{escape(title)}</title>",
        f'<rect width="{WIDTH}" height="{height}" rx="6" fill="#fff"/>',
        f'<text x="12" y="24" font-weight="600">{escape(title)}</text>',
    ]
    for row, (label, value) in enumerate(sorted(values.items(), key=lambda pair: pair[1]), start=1):
        top, colour = row * ROW + 10, "#2563eb" if label in ours else "#9aa5b1"
        parts += [
            f'<text x="{LABELS - 10}" y="{top + 15}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{value * scale:.1f}" height="20" rx="2" fill="{colour}"/>',
            f'<text x="{LABELS + value * scale + 6:.1f}" y="{top + 15}">{value:.1f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
