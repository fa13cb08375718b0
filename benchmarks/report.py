"""Holds the saved results against their targets, and draws build/bench/performance.svg."""

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks import results

PHASES = {"detect": "#0072b2", "fence": "#d55e00", "attach": "#e69f00", "start": "#009e73"}
MET, MISSED = "#0072b2", "#d55e00"


def draw_failover(axes, variants):
    """variants holds the mean seconds of each phase, since means add up and medians do not."""
    names, left = list(variants), [0] * len(variants)
    for phase, colour in PHASES.items():
        widths = [variants[name][phase] for name in names]
        bars = axes.barh(names, widths, left=left, color=colour, label=phase)
        left = [start + width for start, width in zip(left, widths, strict=True)]
    axes.bar_label(bars, [f"{total:.1f} s" for total in left], padding=4)
    axes.set_title("From power-off to the first write on another node", loc="left")
    axes.set(xlabel="mean seconds", xlim=(0, 1.12 * max(left)))
    axes.legend(frameon=False, ncols=2, loc="lower right")


def draw_targets(axes, targets):
    shares = [100 * value / most for value, most in targets.values()]
    bars = axes.barh(list(targets), shares, color=[MET if share <= 100 else MISSED for share in shares])
    labels = [f"{round(value, 2):.3g} of {most:g}" for value, most in targets.values()]
    axes.bar_label(bars, labels, padding=4, backgroundcolor="white", fontsize="small")
    axes.axvline(100, color="black", linewidth=1, zorder=0)
    axes.set_title("Each result against its target", loc="left")
    axes.set(xlabel="% of the most allowed; less is better", xlim=(0, 20 + max(100, *shares)))


def draw(saved, targets):
    figure = Figure(figsize=(9, 13), layout="constrained")
    above, below = figure.subplots(2, height_ratios=(1, 3.4))
    if variants := {
        name: phases for each in saved.values() for name, phases in each.get("means", {}).items()
    }:
        draw_failover(above, variants)
    draw_targets(below, targets)
    for axes in above, below:
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "flexdriver"}):
        figure.savefig(
            results.FOLDER / "performance.svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )


def main():
    saved = results.load()
    targets = {title: pair for each in saved.values() for title, pair in each["targets"].items()}
    for title, (value, most) in targets.items():
        print(f"{title:50}{value:8.2f}   at most {most:<6g}{'met' if value <= most else 'MISSED'}")
    draw(saved, targets)
    print(f"The chart is in {results.FOLDER}")


if __name__ == "__main__":
    main()
