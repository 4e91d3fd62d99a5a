"""The compiled CPU code, in Numba: a lookup resolves each id to an address, then pools."""
