"""The genetic relationship matrix of PLINK genotypes, as a plain array expression in 8 MB.

    python examples/grm.py hapmap3.bed grm.zarr

It equals `plink2 --nonfounders --make-rel meanimpute`. `ooc.genomics.grm` has PLINK's other conventions.
"""

import argparse

import numpy as np

import ooc

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("bed", help="a .bed file, with its .fam and .bim beside it")
parser.add_argument("out", help="the Zarr store or .npy file to write")
parser.add_argument("--memory", default="8MB")
parser.add_argument("--overwrite", action="store_true")
args = parser.parse_args()

g = ooc.open(args.bed)  # Samples x variants: copies of allele A1, or -1 for a missing call.
called = g >= 0
mean = (ooc.maximum(g, 0).sum(axis=0) / ooc.maximum(called.sum(axis=0), 1)).astype(np.float32)
spread = ooc.sqrt(mean * (1 - mean / 2))
z = ooc.where(called & (spread > 0), (g - mean) / spread, 0)
grm = z @ z.T / g.shape[1]

print(ooc.explain(grm, memory=args.memory))
grm = grm.store(args.out, memory=args.memory, overwrite=args.overwrite)
print(f"Wrote {args.out}: {grm.shape[0]} samples, from {g.shape[1]} variants. Its first corner:")
print(grm[:4, :4].compute())
