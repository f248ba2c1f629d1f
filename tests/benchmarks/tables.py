"""A suite's medians as a Markdown table, with ratios to the first row of each column."""


def ratios(rows, figure):
    base = next(iter(rows.values()))[figure]
    return {label: round(figures[figure] / base, 2) for label, figures in rows.items()}


def table(title, figures, results):
    columns = side_by_side(results, figures) if figures else in_full(*results.values())
    labels = next(iter(results.values()))
    lines = [[title, *columns], ["---"] + ["--:"] * len(columns)]
    lines += [[label, *(str(cells.get(label, "")) for cells in columns.values())] for label in labels]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "".join(f"\n| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def side_by_side(results, figures):
    columns = {}
    for column, rows in results.items():
        figure = next(name for name in figures if name in next(iter(rows.values())))
        columns[column] = {
            label: f"{ratio:.2f}x ({rows[label][figure]})" for label, ratio in ratios(rows, figure).items()
        }
    return columns


def in_full(rows):
    names = dict.fromkeys(name for figures in rows.values() for name in figures)
    columns = {name: {label: figures.get(name, "") for label, figures in rows.items()} for name in names}
    return {"ratio": ratios(rows, "steps_per_second"), **columns} if "steps_per_second" in names else columns
