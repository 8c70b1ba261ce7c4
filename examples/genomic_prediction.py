"""Predict a trait from genotypes (GBLUP), by `grm` and `solve`.

    python examples/genomic_prediction.py hapmap3.bed

The trait is simulated on the given genotypes, so that predictions can be compared with the true genetic
values. A fifth of the samples are held out, and scaled by the allele frequencies of the others.
"""

import argparse

import numpy as np

import ooc

HERITABILITY = 0.6


def predict(gt, train, test, trait, heritability):
    """The expected trait of the samples `test`, given that of the samples `train`."""
    k = ooc.persist(ooc.genomics.grm(gt, mean_impute=True, freq=ooc.genomics.frequency(gt[train])))
    noise = (1 - heritability) / heritability * ooc.eye(len(train), dtype=k.dtype)
    weights = ooc.linalg.solve(k[train][:, train] + noise, (trait - trait.mean()).astype(k.dtype))
    return (k[test][:, train] @ weights).compute() + trait.mean()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("genotypes")
    parser.add_argument("--memory", default="32MB")
    args = parser.parse_args(arguments)

    gt, rng = ooc.genomics.open(args.genotypes), np.random.default_rng(0)
    samples, variants = gt.shape
    test, train = (np.sort(part) for part in np.split(rng.permutation(samples), [samples // 5]))
    with ooc.config(memory=args.memory):
        genetic = (ooc.genomics.standardize(gt) @ rng.standard_normal(variants, np.float32)).compute()
        genetic *= np.sqrt(HERITABILITY) / genetic.std()
        trait = genetic + rng.normal(0, np.sqrt(1 - HERITABILITY), samples)
        predicted = predict(gt, train, test, trait[train], HERITABILITY)

    print(f"Trained on {len(train)} samples and {variants} variants. In the other {len(test)} samples:")
    for name, truth in (("the trait", trait), ("the true genetic value", genetic)):
        print(f"  correlation with {name}: {np.corrcoef(predicted, truth[test])[0, 1]:.2f}")


if __name__ == "__main__":
    main()
