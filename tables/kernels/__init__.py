"""The compiled CPU code, in Numba.

A lookup starts from `bags`. `resolve` turns each id into a row and each row into an address, by way of
`idmap`, `locate` and `index`. `cache` and `reads` fetch the rows that lie on SSD. Then `pool` dequantizes and
adds up the rows, with `simd` as its inner loop. `records` has the arrays that they share, and `native` their
decorators and raw instructions. `halves` reads float16 on any processor, and `disk_cache` keeps what is
compiled. `handles` lets a lookup in RAM be one cheap call. A write changes an id map through `idmap_edits`.

`interaction` and `activations` serve the dense part, between its large products. `json_numbers` reads a
request's numbers, by way of `json_tokens`.
"""
