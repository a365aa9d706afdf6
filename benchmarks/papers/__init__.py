"""Runs the central experiments of the GraphKV and PartRep papers, and tabulates them."""
