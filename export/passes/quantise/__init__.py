"""A folded graph and its ranges in; the same with Q/DQ nodes where a runtime fuses them, out."""
