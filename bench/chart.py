"""The README's chart: one panel for each head dimension and mask."""

from pathlib import Path

from matplotlib.figure import Figure

from timing import Cell

COLOURS = {"FlashAttention-2": "#c3c8d0", "cuDNN": "#6b7686", "FlashT": "#e4572e"}
BAR_WIDTH = 0.28


def draw_chart(rates: dict[Cell, dict[str, float]], title: str, path: Path) -> None:
    head_dims = sorted({cell.head_dim for cell in rates})
    figure = Figure(figsize=(12, 5.6), layout="constrained")
    panels = figure.subplots(2, len(head_dims), sharey=True, squeeze=False)
    for row, causal in enumerate((False, True)):
        for panel, head_dim in zip(panels[row], head_dims, strict=True):
            cells = [cell for cell in rates if (cell.head_dim, cell.causal) == (head_dim, causal)]
            for slot, (name, colour) in enumerate(COLOURS.items()):
                positions = [index + (slot - 1) * BAR_WIDTH for index in range(len(cells))]
                bars = panel.bar(positions, [rates[cell][name] for cell in cells], BAR_WIDTH, color=colour, label=name)
                if name == "FlashT":
                    panel.bar_label(bars, fmt="%.0f", fontsize=8)
            panel.set_xticks(range(len(cells)), [f"{cell.length // 1024}k" for cell in cells])
            panel.set_title(f"head dimension {head_dim}, {'causal' if causal else 'no mask'}", fontsize=10)
            panel.spines[["top", "right"]].set_visible(False)
            panel.margins(y=0.1)
        panels[row][0].set_ylabel("TFLOP/s")
    figure.suptitle(f"{title}, by sequence length")
    figure.legend(*panels[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)
