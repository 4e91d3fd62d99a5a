"""Lifts the numbers out of a JSON request into arrays, so that none of them becomes a Python object.

A *value* here is a number, a list of numbers or a list of such lists, under a key of a nested object. What is
left when each has become `[]` is the request's *skeleton*. That is valid JSON if and only if the request is,
and a real decoder reads it. Whatever these kernels can't hold exactly stays in the skeleton.
"""

import math

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from tierserve.tables.formats import Bytes, Ints
from tierserve.tables.kernels.native import (
    I64,
    address_of,
    brief_kernel,
    emit_call,
    emit_pointer,
    inlined_kernel,
    int64_intrinsic,
    non_allocating_kernel,
)

# The columns of `values`. A value of rank 0 or 1 has one row.
RANK = 0
IS_FLOAT = 1  # Its numbers are then the bits of float64s.
FIRST_NUMBER = 2
END_NUMBER = 3
FIRST_ROW = 4
END_ROW = 5
WIDTH = 6  # of every row, or IRREGULAR
COLUMNS = 7

IRREGULAR = -1
FAILED = -1

_QUOTE = ord('"')
_BACKSLASH = ord("\\")
_COLON = ord(":")
_COMMA = ord(",")
_OPEN_LIST = ord("[")
_CLOSE_LIST = ord("]")
_OPEN_OBJECT = ord("{")
_CLOSE_OBJECT = ord("}")
_MINUS = ord("-")
_PLUS = ord("+")
_POINT = ord(".")
_ZERO = ord("0")
_NINE = ord("9")
_EXPONENTS = (ord("e"), ord("E"))
_SPACES = (ord(" "), ord("\t"), ord("\n"), ord("\r"))

_INPUT_DEPTH = 2  # The request's own fields are at depth 1.
_MAX_DIGITS = 19  # Any number of so many digits fits a uint64.
_MAX_EXACT = 2**53  # A float64 holds every integer below this.
_POWERS_OF_TEN = np.array([float(10**power) for power in range(_MAX_DIGITS + 1)])  # Each is exact.


@brief_kernel
def lift(
    text: Bytes, max_depth: int, skeleton: Bytes, values: Ints, numbers: Ints, row_ends: Ints
) -> tuple[int, int, int]:
    """Parts a request into its skeleton and its values.

    Args:
        text: The request in UTF-8, which need not be valid JSON. It must be all of a `bytes` object, since
            Python keeps a zero after those.
        max_depth: How deeply objects may be nested.
        skeleton: Receives the skeleton. It needs the text's size, and a byte for each row of `values`.
        values: Receives a row for each value, in the order of the text.
        numbers: Receives the numbers of all the values. It needs a place for each colon and each comma.
        row_ends: Receives where each row ends among the numbers. It needs as many places.

    Returns:
        The skeleton's size, the number of values, and the number of the text's lists and objects. The size is
        FAILED if one of the request's own fields is a list, or if the objects or the values are too many.
    """
    size = 0
    count = 0
    containers = 0
    open_objects = 0
    open_lists = 0
    at = 0
    while at < len(text):
        byte = text[at]
        end = at + 1
        if byte == _QUOTE:
            end = _end_of_string(text, at)
        elif byte == _OPEN_OBJECT:
            open_objects += 1
            containers += 1
        elif byte == _CLOSE_OBJECT:
            open_objects -= 1
        elif byte == _OPEN_LIST:
            open_lists += 1
            containers += 1
        elif byte == _CLOSE_LIST:
            open_lists -= 1
        if open_objects > max_depth or (open_lists > 0 and open_objects < _INPUT_DEPTH):
            return FAILED, 0, 0
        for position in range(at, end):
            skeleton[size] = text[position]
            size += 1
        at = end

        if byte != _COLON or open_lists != 0 or open_objects < _INPUT_DEPTH:
            continue
        if count == len(values):
            return FAILED, 0, 0
        _start_value(values, count)
        value = values[count]
        end = _read_value(text, at, value, numbers, row_ends)
        if end != FAILED:
            containers += _list_count(value)
            skeleton[size] = _OPEN_LIST
            skeleton[size + 1] = _CLOSE_LIST
            size += 2
            count += 1
            at = end
    return size, count, containers


@brief_kernel
def stack(
    values: Ints,
    numbers: Ints,
    row_ends: Ints,
    chosen: Ints,
    examples: Ints,
    new_values: Ints,
    new_numbers: Ints,
    new_row_ends: Ints,
) -> bool:
    """Makes one request of several with one skeleton, as if a single caller had sent all their examples.

    Args:
        values: What `lift` gave for their texts, end to end, as are `numbers` and `row_ends`.
        chosen: For each of the skeleton's values, whether it is wanted. The others are left empty.
        examples: Receives each request's number of examples. It must hold zeros.
        new_values: Receives the values of the one request, as do `new_numbers` and `new_row_ends`.

    Returns:
        Whether, in each request, the chosen values are lists of one length, which is not 0.
    """
    for place in range(len(new_values)):
        _start_value(new_values, place)
        stacked = new_values[place]
        stacked[RANK] = max(values[place, RANK], 1)
        if not chosen[place]:
            continue
        for request in range(len(examples)):
            value = values[request * len(new_values) + place]
            length = _length(value)
            if value[RANK] != stacked[RANK] or length == 0 or examples[request] not in (0, length):
                return False
            examples[request] = length
            if not _append(value, numbers, row_ends, stacked, new_numbers, new_row_ends):
                return False
        if stacked[RANK] == 1:
            _end_row(stacked, new_row_ends, stacked[FIRST_NUMBER])
    return True


@brief_kernel
def gather_bags(
    values: Ints, numbers: Ints, row_ends: Ints, chosen: Ints, shared: bool, ids: Ints, offsets: Ints
) -> tuple[int, int]:
    """Lays some values end to end as features. A row is a bag, and so is a number of an unshared flat list.

    `ids` and `offsets` receive the fields of `Bags`.

    Returns:
        The number of ids, and of each feature's bags. The latter is 0 unless they all are equally many bags
        of integers.
    """
    id_count = 0
    bag_count = 0
    bags_each = 0
    offsets[0] = 0
    for place in range(len(chosen)):
        value = values[chosen[place]]
        if value[IS_FLOAT] or (value[RANK] == 0 and not shared):
            return 0, 0
        shift = id_count - value[FIRST_NUMBER]
        for number in range(value[FIRST_NUMBER], value[END_NUMBER]):
            ids[id_count] = numbers[number]
            id_count += 1

        bags_before = bag_count
        if value[RANK] == 1 and not shared:
            for number in range(value[FIRST_NUMBER], value[END_NUMBER]):
                bag_count += 1
                offsets[bag_count] = number + 1 + shift
        else:
            for row in range(value[FIRST_ROW], value[END_ROW]):
                bag_count += 1
                offsets[bag_count] = row_ends[row] + shift
        if place > 0 and bag_count - bags_before != bags_each:
            return 0, 0
        bags_each = bag_count - bags_before
    return id_count, bags_each


@inlined_kernel
def _start_value(values: Ints, count: int) -> None:
    """Makes the next row of `values` one with no numbers yet."""
    value = values[count]
    value[:] = 0
    if count > 0:
        value[FIRST_NUMBER] = value[END_NUMBER] = values[count - 1, END_NUMBER]
        value[FIRST_ROW] = value[END_ROW] = values[count - 1, END_ROW]


@non_allocating_kernel
def _append(
    value: Ints, numbers: Ints, row_ends: Ints, target: Ints, target_numbers: Ints, target_row_ends: Ints
) -> bool:
    """Adds a value's items to another of its rank. Returns False if one can't be held exactly there."""
    place = value[FIRST_NUMBER]
    for row in range(value[FIRST_ROW], value[END_ROW]):
        first_number = target[END_NUMBER]
        while place < row_ends[row]:
            if value[IS_FLOAT]:
                fits = _add_float(np.int64(numbers[place]).view(np.float64), target, target_numbers)
            else:
                fits = _add_integer(numbers[place], target, target_numbers)
            if not fits:
                return False
            place += 1
        if value[RANK] == 2:
            _end_row(target, target_row_ends, first_number)
    return True


@inlined_kernel
def _length(value: Ints) -> int:
    if value[RANK] == 2:
        return int(value[END_ROW] - value[FIRST_ROW])
    return int(value[END_NUMBER] - value[FIRST_NUMBER])


@inlined_kernel
def _list_count(value: Ints) -> int:
    if value[RANK] == 2:
        return 1 + _length(value)
    return int(value[RANK])


# Each of the readers below returns the position after what it has read, or FAILED.


@non_allocating_kernel
def _read_value(text: Bytes, at: int, value: Ints, numbers: Ints, row_ends: Ints) -> int:
    at = _skip_space(text, at)
    if _byte_at(text, at) != _OPEN_LIST:
        at = _read_number(text, at, value, numbers)
        _end_row(value, row_ends, value[FIRST_NUMBER])
        return at

    value[RANK] = 1
    if _byte_at(text, _skip_space(text, at + 1)) == _OPEN_LIST:
        value[RANK] = 2
        at = _skip_space(text, at + 1)
    while True:
        at = _read_row(text, at, value, numbers, row_ends)
        if at == FAILED or value[RANK] == 1:
            return at
        at = _skip_space(text, at)
        if _byte_at(text, at) == _CLOSE_LIST:
            return at + 1
        if _byte_at(text, at) != _COMMA:
            return FAILED
        at = _skip_space(text, at + 1)


@inlined_kernel
def _read_row(text: Bytes, at: int, value: Ints, numbers: Ints, row_ends: Ints) -> int:
    if _byte_at(text, at) != _OPEN_LIST:
        return FAILED
    first_number = value[END_NUMBER]
    at = _skip_space(text, at + 1)
    while _byte_at(text, at) != _CLOSE_LIST:
        if value[END_NUMBER] > first_number:
            if _byte_at(text, at) != _COMMA:
                return FAILED
            at = _skip_space(text, at + 1)
        at = _read_number(text, at, value, numbers)
        if at == FAILED:
            return FAILED
        at = _skip_space(text, at)
    _end_row(value, row_ends, first_number)
    return at + 1


@inlined_kernel
def _end_row(value: Ints, row_ends: Ints, first_number: int) -> None:
    width = value[END_NUMBER] - first_number
    if value[END_ROW] == value[FIRST_ROW]:
        value[WIDTH] = width
    elif width != value[WIDTH]:
        value[WIDTH] = IRREGULAR
    row_ends[value[END_ROW]] = value[END_NUMBER]
    value[END_ROW] += 1


@inlined_kernel
def _read_number(text: Bytes, start: int, value: Ints, numbers: Ints) -> int:
    sign = 1
    at = start
    if _byte_at(text, at) == _MINUS:
        sign = -1
        at += 1
    end, digits = _read_digits(text, at, 0)
    digit_count = end - at
    if digit_count == 0 or (digit_count > 1 and text[at] == _ZERO):
        return FAILED
    if _byte_at(text, end) != _POINT and _byte_at(text, end) not in _EXPONENTS:
        fits = digit_count <= _MAX_DIGITS and digits >= 0
        if fits and _add_integer(sign * digits, value, numbers):
            return end
        return FAILED

    decimals = 0
    if _byte_at(text, end) == _POINT:
        at = end + 1
        end, digits = _read_digits(text, at, digits)
        decimals = end - at
        if decimals == 0:
            return FAILED
    has_exponent = _byte_at(text, end) in _EXPONENTS
    if not has_exponent and digit_count + decimals <= _MAX_DIGITS and 0 <= digits < _MAX_EXACT:
        number = sign * (digits / _POWERS_OF_TEN[decimals])  # Both are exact, so it is rounded only once.
    else:
        end, number = _read_long_float(text, start, end)
    if end != FAILED and _add_float(number, value, numbers):
        return end
    return FAILED


@non_allocating_kernel
def _read_long_float(text: Bytes, start: int, end: int) -> tuple[int, float]:
    """Has C round a float. Its digits before any exponent reach to `end`."""
    if _byte_at(text, end) in _EXPONENTS:
        at = end + 1
        if _byte_at(text, at) in (_MINUS, _PLUS):
            at += 1
        end, _ = _read_digits(text, at, 0)
    bits = _strtod(address_of(text) + start, address_of(text) + end)
    number = np.int64(bits).view(np.float64)
    if not np.isfinite(number):
        return FAILED, 0.0
    return end, number


@int64_intrinsic(types.int64)
def _strtod(builder: ir.IRBuilder, start: ir.Value, end: ir.Value) -> ir.Value:
    """The bits of the float that C reads between two addresses, or those of NaN if it stops elsewhere.

    It does so if an exponent has no digits, or under a locale with a decimal comma.
    """
    stop = cgutils.alloca_once(builder, I64)
    number = emit_call(builder, "strtod", ir.DoubleType(), emit_pointer(builder, start), stop)
    stops_at_end = builder.icmp_signed("==", builder.load(stop), end)
    return builder.bitcast(builder.select(stops_at_end, number, ir.DoubleType()(math.nan)), I64)


@inlined_kernel
def _add_integer(number: int, value: Ints, numbers: Ints) -> bool:
    if value[IS_FLOAT]:
        return abs(number) < _MAX_EXACT and _add_float(float(number), value, numbers)
    numbers[value[END_NUMBER]] = number
    value[END_NUMBER] += 1
    return True


@inlined_kernel
def _add_float(number: float, value: Ints, numbers: Ints) -> bool:
    """A value's first float turns its integers into floats too, unless that would change one."""
    if not value[IS_FLOAT]:
        value[IS_FLOAT] = True
        for place in range(value[FIRST_NUMBER], value[END_NUMBER]):
            if abs(numbers[place]) >= _MAX_EXACT:
                return False
            numbers[place] = np.float64(numbers[place]).view(np.int64)
    numbers[value[END_NUMBER]] = np.float64(number).view(np.int64)
    value[END_NUMBER] += 1
    return True


@inlined_kernel
def _read_digits(text: Bytes, at: int, digits: int) -> tuple[int, int]:
    """Appends the digits from `at` on to the number `digits`, which wraps around if they are too many."""
    number = np.uint64(digits)
    while _ZERO <= _byte_at(text, at) <= _NINE:
        number = np.uint64(10) * number + np.uint64(_byte_at(text, at) - _ZERO)
        at += 1
    return at, int(np.int64(number))


@inlined_kernel
def _end_of_string(text: Bytes, start: int) -> int:
    at = start + 1
    while at < len(text) and text[at] != _QUOTE:
        if text[at] == _BACKSLASH:
            at += 1
        at += 1
    return min(at + 1, len(text))


@inlined_kernel
def _skip_space(text: Bytes, at: int) -> int:
    while _byte_at(text, at) in _SPACES:
        at += 1
    return at


@inlined_kernel
def _byte_at(text: Bytes, at: int) -> int:
    """It is 0 after the text's end."""
    if at < len(text):
        return int(np.int64(text[np.uint64(at)]))
    return 0
