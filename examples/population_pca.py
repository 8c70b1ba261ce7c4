"""Plot the first principal components of genotypes, coloured by population. Needs matplotlib.

    python examples/population_pca.py hapmap3.bed populations.tsv pca.png

The populations are a tab-separated table with the columns IID and POP.
"""

import argparse
import itertools

import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

import ooc


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("genotypes")
    parser.add_argument("populations")
    parser.add_argument("plot", help="the image to write")
    parser.add_argument("--memory", default="64MB")
    args = parser.parse_args(arguments)

    gt = ooc.genomics.open(args.genotypes)
    labels = pd.read_csv(args.populations, sep="\t", dtype=str).rename(columns=lambda name: name.lstrip("#"))
    population = gt.samples["IID"].map(labels.set_index("IID")["POP"]).fillna("unknown")
    components = ooc.genomics.pca(gt, 4, memory=args.memory)

    figure = Figure(figsize=(10, 4.4), layout="constrained")
    panels = figure.subplots(1, 2)
    styles = zip(itertools.cycle([*colormaps["tab10"].colors, "black"]), itertools.cycle("o^s"))
    for name, (colour, marker) in zip(sorted(population.unique()), styles, strict=False):
        points = components.vectors[population == name]
        for panel, first in zip(panels, (0, 2), strict=True):
            panel.scatter(
                *points[:, first : first + 2].T, 14, [colour], marker=marker, alpha=0.7, lw=0, label=name
            )
    names = [f"PC{i} (eigenvalue {value:.1f})" for i, value in enumerate(components.values, 1)]
    panels[0].set(xlabel=names[0], ylabel=names[1])
    panels[1].set(xlabel=names[2], ylabel=names[3])
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False, markerscale=2
    )
    figure.suptitle(f"{gt.shape[0]:,} samples x {gt.shape[1]:,} variants")
    figure.savefig(args.plot, dpi=110)
    print(f"Wrote {args.plot}")


if __name__ == "__main__":
    main()
