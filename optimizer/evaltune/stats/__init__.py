"""Pure statistics. Every function takes one value for each cluster of cases, never for each case."""
