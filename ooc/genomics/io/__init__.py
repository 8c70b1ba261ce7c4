"""Read genotypes, phenotypes and weights, and write PLINK's output files."""
