"""Each rank's features and labels in; the loss of a classifier split by class out.

Margins, sampling and bounded memory are options of that one product.
"""
