"""A released import path for the classes that `swap_tbes` leaves in a model. The code is in `tbe_swap`."""

from tierserve.export.tbe_swap.ssd_tbe import SharedRows, SsdTbe

__all__ = ["SharedRows", "SsdTbe"]
