"""Draw accuracy against conditions from the figures that benchmarks.accuracy wrote, and list the tables we lose."""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

TITLES = {"small": "23 small tables", "larger": "7 larger tables"}
HEDGE_COLOR, PEER_COLOR = "#0b5cad", "#6b7280"


def plot_accuracy(axes: Axes, results: pd.DataFrame) -> None:
    by_model = results.groupby("model")
    means = by_model[["accuracy", "conditions"]].mean()[by_model.size() == results["table"].nunique()]
    for model, (accuracy, conditions) in means.iterrows():
        if pd.isna(conditions):
            axes.axhline(accuracy, color=PEER_COLOR, linestyle=":", linewidth=1)
            axes.annotate(model, (0.01, accuracy), xycoords=axes.get_yaxis_transform(), va="bottom", color=PEER_COLOR)
        elif ":" not in model:
            color = HEDGE_COLOR if model == "hedge" else PEER_COLOR
            axes.plot(conditions, accuracy, "o", color=color)
            axes.annotate(model, (conditions, accuracy), (6, -3), textcoords="offset points", color=color)
    axes.set(xscale="log", xlabel="Conditions in the whole model", ylabel="Held-out accuracy, %")
    axes.margins(x=0.25, y=0.1)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, nargs="+", help="where two hold a model's figure, the first counts")
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    results = pd.concat(map(pd.read_csv, options.csv)).drop_duplicates(["model", "table"])
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (suite, title) in zip(figure.subplots(1, 2), TITLES.items(), strict=True):
        plot_accuracy(axes, results[results["suite"] == suite])
        axes.set_title(title)
    figure.savefig(options.picture, dpi=110)
    accuracy = results[results["suite"].isin(TITLES)].pivot(index="table", columns="model", values="accuracy")
    print("| Peer | Tables where it leads `hedge` by a point or more |\n|---|---|")
    for peer in (model for model in accuracy if not model.startswith("hedge")):
        lead = (accuracy[peer] - accuracy["hedge"]).sort_values(ascending=False)
        print(f"| {peer} | {', '.join(f'{table} ({gap:.1f})' for table, gap in lead[lead >= 1].items())} |")


if __name__ == "__main__":
    main()
